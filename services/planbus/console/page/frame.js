// The frame around every view: the top bar, the notices, and the signed-in user's dialog.

import { isConfined, may, me, signer, stored } from "./api.js";
import { dialog, form, labelled } from "./dialog.js";
import { h, show } from "./dom.js";
import { some } from "./format.js";
import { help } from "./keys.js";
import { places } from "./menu.js";
import { fields, moment } from "./parts.js";
import { pausedBy, pausedName } from "./pauses.js";
import { link, refresh } from "./route.js";
import { startRun } from "./views/start.js";

export const brand = (tag, ...more) =>
  h(
    `${tag}.brand`,
    h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }),
    h("span", "planbus"),
    more,
  );

export const applyTheme = () => (document.documentElement.dataset.theme = stored.get("theme"));

// The view on which More was pressed. The second row closes when the user goes elsewhere.
let expandedOn = null;

function navigation(view, waiting, redraw) {
  const offered = places();
  const current = offered.find((place) => view === place.view || view === place.within);
  if (expandedOn !== view) expandedOn = null;
  const expanded = expandedOn !== null;
  const place = (each) =>
    h(
      "a",
      { href: link(each.view), class: each.extra && "extra", "aria-current": each === current && "page" },
      each.label,
      each.view === "inbox" && waiting && h("span.count", waiting),
    );
  const onclick = () => ((expandedOn = expanded ? null : view), redraw());
  return h(
    "nav",
    { "aria-label": "Main", "data-expanded": expanded },
    offered.filter((each) => !each.extra).map(place),
    offered.some((each) => each.extra) &&
      h(
        "button.more",
        { onclick, "aria-expanded": String(expanded), class: current?.extra && "current" },
        "More",
      ),
    offered.filter((each) => each.extra).map(place),
  );
}

/** The operator's token has no name, so its button also tells where to set one. */
const userLabel = () =>
  me?.name
    ? [[me.name, me.tenant].filter(Boolean).join(" · "), h("span.unseen", " Settings")]
    : [me && `${signer() ?? "console"} · `, "Settings"];

export function drawFrame(state, signOut) {
  const { view, deployment, waiting, trouble } = state;
  show(
    document.getElementById("bar"),
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    brand("span", deployment && h("span.tag", { title: "Namespace" }, deployment.namespace)),
    me && navigation(view, waiting, () => drawFrame(state, signOut)),
    h("span.pulse", { class: trouble ? "is-failed" : "is-succeeded" }, trouble ? "Not live" : "Live"),
    h("button.quiet", { onclick: help, "data-key": "?" }, "Keys"),
    h("button.user.quiet", { onclick: () => account(deployment, signOut) }, userLabel()),
    may("client") && h("button.primary", { onclick: () => startRun(deployment), "data-key": "n" }, "New run"),
  );
  const idle = deployment?.routers === 0 && [
    "No router is running, so no run can move. Start ",
    h("code", "planbus router"),
    ".",
  ];
  const notices = trouble ? [`${trouble} Trying again.`] : [idle, pauseNotice(deployment?.pauses ?? [])];
  show(
    document.getElementById("notices"),
    notices.filter(Boolean).map((notice) => h("p", notice)),
  );
}

function pauseNotice(pauses) {
  if (!pauses.length) return null;
  const names = some(pauses.map(pausedName), 3);
  return [
    h("strong", `Paused: ${names}.`),
    pauses.length === 1 ? ` Its calls wait. ${pausedBy(pauses[0])} ` : " Their calls wait. ",
    !isConfined() && h("a", { href: link("agents") }, "See the pauses"),
  ];
}

const identity = (deployment) =>
  fields(
    ["Name", me.name ?? "None: this is the operator's token"],
    ["Roles", me.roles.join(", ") + (me.goals_only ? ", for goals only" : "")],
    ["Tenant", me.tenant ?? "All"],
    ["Apps", me.apps ? me.apps.join(", ") || "None" : "All"],
    ["Expires", moment(me.expires_at) || "Never"],
    ["Namespace", deployment?.namespace],
  );

function account(deployment, signOut) {
  const name = h("input", {
    type: "text",
    value: stored.get("name"),
    placeholder: "console",
    maxlength: 200,
  });
  const themes = [
    ["", "As the system"],
    ["light", "Light"],
    ["dark", "Dark"],
  ];
  const theme = h(
    "select",
    themes.map(([value, label]) => h("option", { value, selected: value === stored.get("theme") }, label)),
  );
  const save = () => {
    stored.set("name", name.value);
    stored.set("theme", theme.value);
    applyTheme();
    element.close();
    refresh();
  };
  const element = dialog("Account and settings", () =>
    form(
      "Settings",
      save,
      [
        me && identity(deployment),
        !me?.name &&
          labelled(
            "Your name",
            name,
            "It is recorded with what you approve, deny, answer, cancel and pause.",
          ),
        labelled("Theme", theme),
      ],
      [h("button.primary", "Save"), h("button", { type: "button", onclick: signOut }, "Sign out")],
    ),
  );
}
