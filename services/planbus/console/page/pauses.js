// Paused tools and apps: how they read, and pausing and resuming them.

import { may, post, remove, signer } from "./api.js";
import { confirm, reasonField, toast } from "./dialog.js";
import { h } from "./dom.js";
import { relative } from "./format.js";
import { icon } from "./parts.js";

export const pausedName = ({ name }) => name.replace(/^(.*):\*$/, "all of app $1");

export const pausedBy = ({ by, at, reason }) =>
  `By ${by || "someone unnamed"}, ${relative(at)}${reason ? `: “${reason}”` : ""}.`;

export function pauseList(pauses) {
  const line = (pause) =>
    h(
      "li",
      { key: pause.name },
      icon("waiting"),
      h("div", h("strong.id", pausedName(pause)), h("p.soft", pausedBy(pause))),
      may("admin") && h("button", { onclick: () => resume(pause, pauses) }, "Resume…"),
    );
  return pauses.length > 0 && h("ul.pauses.card", { "aria-label": "Pauses" }, pauses.map(line));
}

const appOf = (name) => `${name.split(":")[0]}:*`;

export const pauseButton = (pool) =>
  h(
    "div.actions",
    !pool.paused && h("button", { key: "one", onclick: () => pause(pool.name) }, "Pause…"),
    h("button", { key: "all", onclick: () => pause(appOf(pool.name)) }, "Pause its app…"),
  );

function pause(name) {
  const reason = h("input", { type: "text", maxlength: 200, autofocus: true });
  const what = pausedName({ name });
  const effect = "This holds for every tenant. Running calls finish, and the rest wait until it is resumed.";
  confirm(
    `Pause ${what}`,
    [h("p", effect), reasonField(reason)],
    h("button.danger", "Pause"),
    () => post("v1/pauses", { name, reason: reason.value, by: signer() }),
    // If it was paused already, this is the earlier pause, with its author and reason.
    (made) => toast(`Paused ${what}. ${pausedBy(made)}`),
  );
}

function resume(pause, pauses) {
  const what = pausedName(pause);
  const wider = pauses.find((each) => each !== pause && each.name === appOf(pause.name));
  const effect = wider
    ? `Its calls will still wait, since ${pausedName(wider)} is paused.`
    : "The calls that have waited start at once, unless another pause holds them.";
  confirm(
    `Resume ${what}`,
    h("div.part", h("p.soft", "Paused. ", pausedBy(pause)), h("p", effect)),
    h("button.primary", "Resume"),
    () => remove("v1/pauses", { name: pause.name }),
    () => toast(`Resumed ${what}.`),
  );
}
