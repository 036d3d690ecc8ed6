// The versions of a run's plan, each with why it came and how it differs from the one before.

import { get, runPath } from "../api.js";
import { h } from "../dom.js";
import { documentBlock, empty, section } from "../parts.js";
import { changed } from "../route.js";
import { code } from "../values.js";
import { counted, duration, toolName } from "../format.js";

const MAX_LISTED = 200;

export const load = (route) => get(`${runPath(route.id, "page")}/versions`, { version: route.version });

const cause = ({ reason, step }) =>
  reason === "start" ? "the goal" : `${reason}${step ? ` of ${step}` : ""}`;

export function draw(run, { versions, shown, changes, text }) {
  if (!versions.length) return h("div.card", empty("No plan has been accepted"));
  const entry = ({ version, at, steps, triggers }) =>
    h(
      "a.entry",
      {
        key: version,
        href: changed({ version }),
        "data-row": "follow",
        "aria-current": version === shown && "true",
      },
      h("div", h("strong", `Version ${version}`), h("span.soft", `at ${duration(at - run.started_at)}`)),
      h(
        "p.soft",
        `${counted(steps, "step")}, ${triggers.length ? `from ${cause(triggers[0])}` : "as submitted"}`,
      ),
    );
  const triggers = versions[shown - 1].triggers.filter(({ reason }) => reason !== "start");
  const why = (trigger) =>
    h("p.prose", h("strong", cause(trigger)), trigger.message && `: ${trigger.message}`);
  return h(
    "div.split.leading",
    h("nav.card.entries", { "aria-label": "Versions" }, versions.toReversed().map(entry)),
    h(
      "div.card.panel",
      { key: shown },
      triggers.length > 0 && section("Why the planner was consulted", triggers.slice(0, 20).map(why)),
      shown > 1 && section(`Changes from version ${shown - 1}`, differences(changes, run)),
      section("The whole plan", documentBlock("the plan", text)),
    ),
  );
}

const line = (tone, ...body) =>
  h("div.line", { class: tone }, h("span.sign", tone === "added" ? "+" : "−"), h("div", body));

const change = ({ path, kind, old, new: value }) => [
  kind !== "added" && line("removed", `${path}: `, code(old)),
  kind !== "removed" && line("added", `${path}: `, code(value)),
];

function differences({ added, removed, changed: edited, plan }, run) {
  const hunk = (name, note, lines) =>
    h("div.hunk", h("header", h("strong.id", name), h("span.soft", note)), lines);
  const whole =
    (tone, note) =>
    ({ id, ...step }) =>
      hunk(
        id,
        note,
        Object.entries(step).map(([name, value]) => line(tone, `${name}: `, code(value))),
      );
  // A planner need not repeat finished steps, so omitting one does not remove it.
  const finished = new Set(run.nodes.filter((node) => node.status === "succeeded").map((node) => node.step));
  const left = (step) =>
    finished.has(step.id)
      ? hunk(step.id, `${toolName(step.tool ?? "")} is no longer listed, and its result is kept`)
      : whole("removed", "dropped")(step);
  const hunks = [
    ...edited.map((step) => () => hunk(step.id, "changed", step.changes.map(change))),
    ...added.map((step) => () => whole("added", "new")(step)),
    ...(plan.length ? [() => hunk("plan", "its goal or answer", plan.map(change))] : []),
    ...removed.map((step) => () => left(step)),
  ];
  if (!hunks.length) return h("p.soft", "There are none.");
  return [
    hunks.slice(0, MAX_LISTED).map((make) => make()),
    hunks.length > MAX_LISTED && h("p.soft", `and ${counted(hunks.length - MAX_LISTED, "more step")}`),
  ];
}
