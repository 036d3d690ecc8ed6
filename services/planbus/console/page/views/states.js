// How a step's state reads and looks, in the graph, the lists and its panel.

import { h } from "../dom.js";
import { icon, status } from "../parts.js";
import { now, number, relative, spaced, toolName } from "../format.js";

// Each state in the order in which counts are given, with the icon and colour that it has.
const LOOKS = new Map(
  Object.entries({
    succeeded: "succeeded",
    undone: "undone",
    undoing: "running",
    undo_failed: "failed",
    failed: "failed",
    unknown: "unknown",
    waiting: "waiting",
    held: "waiting",
    running: "running",
    dispatched: "running",
    delayed: "delayed",
    queued: "pending",
    cancelled: "cancelled",
    skipped: "skipped",
    pending: "pending",
  }),
);
const HAVE_RUN = ["succeeded", "undone", "undoing", "undo_failed"];
const WAITS = {
  fact: ({ fact }) => `the fact ${fact}`,
  question: () => "a person",
  delay: () => "a delay to end",
  pause: ({ pause }) => `${pause.name}, which is paused`,
  budget: () => "a shared budget, which calls in progress may use up",
  plan_review: () => "the approval of the whole plan",
  unknown_outcome: () => "the unknown outcome of another call of its tool to be settled",
};
const HELD_BY = { pause: "paused", budget: "budget" };

export const lookOf = (state) => LOOKS.get(state);
export const words = (state) => (state === "dispatched" ? "queued or running" : spaced(state));
export const stateIcon = (state) => icon(lookOf(state));
export const stateTag = (state, text = words(state)) => status(lookOf(state), text);
export const waitsFor = (hold) => WAITS[hold.kind](hold);

const sum = (amounts) => amounts.reduce((total, amount) => total + amount, 0);

/** Triples of a state, its count, and both in words. */
export const ordered = (counts) =>
  [...LOOKS.keys()]
    .filter((state) => counts[state])
    .map((state) => [state, counts[state], `${number(counts[state])} ${words(state)}`]);

/** Steps and items are counted apart. An undo is neither, and shows in the state of what it undoes. */
export function tally(nodes) {
  const [steps, items] = [{}, {}];
  const add = (counts, state, count) => (counts[state] = (counts[state] ?? 0) + count);
  for (const node of nodes) {
    add(steps, node.status, 1);
    for (const [state, count] of Object.entries(node.items ?? {})) add(items, state, count);
  }
  const line = (name, counts) =>
    ordered(counts).length > 0 &&
    h(
      "div.tally",
      { key: name, role: "group", "aria-label": name },
      ordered(items).length > 0 && h("strong", name),
      ordered(counts).map(([state, , text]) => stateTag(state, text)),
    );
  return h("div.tallies", line("Steps", steps), line("Items", items));
}

export const progress = (counts) =>
  h(
    "span.progress",
    ordered(counts).map(([state, count]) =>
      h("i", { key: state, class: `is-${lookOf(state)} ${state}`, style: { "flex-grow": count } }),
    ),
  );

/** The progress bar of a step's items, or of the progress that its call reports. */
export function bar({ items, progress: word }) {
  if (items) return progress(items);
  const share = word?.total > 0 && word.done != null && Math.min(Math.max(word.done / word.total, 0), 1);
  return share !== false && progress({ running: share * 1000, pending: (1 - share) * 1000 });
}

/** What the step does: its tool, its prompt, or the fact that it waits for. */
export function action({ tool, subject, hold }) {
  if (tool === "@prompt") return `prompt: ${subject}`;
  return tool === "@wait" ? `wait: ${hold?.fact ?? subject}` : toolName(tool);
}

/** What is worth knowing at a glance, the most pressing first. */
export function remarks(node) {
  const { items, hold } = node;
  return [
    items &&
      `${number(sum(HAVE_RUN.map((state) => items[state] ?? 0)))}/${number(sum(Object.values(items)))}`,
    node.progress?.done != null &&
      [node.progress.done, node.progress.total]
        .filter((it) => it != null)
        .map(number)
        .join("/"),
    HELD_BY[hold?.kind],
    hold?.kind === "delay" && hold.until > now() + 5 && relative(hold.until),
    node.corrected && "corrected",
    node.tolerated && "optional",
    node.fallback && "fallback",
    node.reused && "reused",
    node.retired && "replaced",
    !items && node.attempts > 1 && `${node.attempts} attempts`,
  ].filter(Boolean);
}

/** Why the step stands as it does, if it has failed, was skipped or waits. */
export function reason({ error, skipped, hold }) {
  if (skipped) return `Skipped, as ${skipped}`;
  if (!hold) return error?.message;
  const ends = hold.kind === "delay" ? "ends" : "times out";
  const times = [
    hold.since && `began ${relative(hold.since)}`,
    hold.until && `${ends} ${relative(hold.until)}`,
  ];
  const span = times.filter(Boolean).join(", ");
  return `${error ? `${error.message} · ` : ""}Waits for ${waitsFor(hold)}${span && ` (${span})`}`;
}

export const conditions = ({ when }) => when && `When ${when.join(", and ")}`;
