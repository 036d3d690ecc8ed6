// One step or item: its reason, arguments, result and attempts.

import { get, runPath } from "../api.js";
import { h } from "../dom.js";
import { choices, effect, fields, icon, pager, problem, runLink, section, status } from "../parts.js";
import { headline, review } from "../question.js";
import { changed } from "../route.js";
import { shown, shownByName } from "../values.js";
import { duration, now, number, priced, relative, spaced, toolName } from "../format.js";

const ORDER = [
  "succeeded",
  "undone",
  "failed",
  "unknown",
  "waiting",
  "running",
  "delayed",
  "cancelled",
  "skipped",
  "pending",
];
const ITEMS = 20;
const FAULTLESS = ["ok", "reused", "skipped", "asked", "approved", "answered"];
const CUT_SHORT = ["void", "withdrawn", "cancelled", "abandoned", "outdated"];
const ordered = (counts) => ORDER.filter((name) => counts[name]).map((name) => [name, counts[name]]);
export const stepLink = (step) => changed({ step, items: "", from: "" });

export const tally = (counts) =>
  ordered(counts).map(([name, count]) => status(name, `${number(count)} ${name}`));

const progress = (counts) =>
  h(
    "span.progress",
    ordered(counts).map(([name, count]) =>
      h("i", { key: name, class: `is-${name}`, style: { "flex-grow": count } }),
    ),
  );

/** The progress bar of a step's items, or of the progress that its call reports. */
export function bar({ items, progress: word }) {
  if (items) return progress(items);
  const share = word?.total > 0 && word.done != null && Math.min(Math.max(word.done / word.total, 0), 1);
  return share !== false && progress({ running: share * 1000, pending: (1 - share) * 1000 });
}

/** What is worth knowing at a glance, the most pressing first. */
export function remarks(node) {
  const total = node.items && Object.values(node.items).reduce((sum, count) => sum + count, 0);
  return [
    node.items && `${number(node.items.succeeded ?? 0)}/${number(total)}`,
    node.progress?.done != null &&
      [node.progress.done, node.progress.total]
        .filter((it) => it != null)
        .map(number)
        .join("/"),
    node.wake_at && node.wake_at > now() + 5 && relative(node.wake_at),
    node.tolerated && "optional",
    node.fallback && "fallback",
    node.reused && "reused",
    node.retired && "replaced",
    !node.items && node.attempts > 1 && `${node.attempts} attempts`,
  ].filter(Boolean);
}

export function stepPanel(run, detail, route) {
  const close = h(
    "a.bare",
    { href: stepLink(""), "aria-label": "Close the step", "data-key": "Escape" },
    "✕",
  );
  if (detail.missing) return [h("header", h("h2.id", route.step), close), h("p.soft", detail.missing)];
  const { node, question } = detail;
  const whole = (name) => async () =>
    (await get(`${runPath(run.run_id, "page")}/step`, { step: node.step, whole: true }))[name];
  const steps = (keys) =>
    keys?.length > 0 &&
    keys.map((key, index) => [index > 0 && ", ", h("a.id", { href: stepLink(key) }, key)]);
  return [
    h("header", h("h2.id", node.step), status(node.status), close),
    node.why && h("p.why", node.why),
    fields(
      [
        "Tool",
        [
          h("span.id", { title: detail.description }, toolName(node.tool)),
          " ",
          !node.child && effect(detail.effect),
        ],
      ],
      ["Item of", detail.parent && steps([detail.parent])],
      ["After", steps(node.needs)],
      ["Child run", node.child && runLink(node.child)],
      ["Progress", node.progress?.message],
      ["Cost", priced(detail.cost)],
      ["Note", remarks({ ...node, items: null, attempts: 0 }).join(", ")],
    ),
    node.error && problem(node.error.code, node.error.message),
    question && h("button.primary.asks", { onclick: () => review(question) }, `${headline(question)}…`),
    node.items && items(detail, route),
    section(
      detail.resolved ? "Arguments" : "Arguments, as planned",
      shownByName(detail.arguments, whole("arguments")),
    ),
    detail.result && section("Result", shown(detail.result, whole("result"))),
    detail.attempts.length > 0 && section("Attempts", h("ol.attempts", detail.attempts.map(attempt))),
    h("details", h("summary", "Definition"), shown(detail.definition, whole("definition"))),
  ];
}

function items({ node, items: page, matching }, route) {
  const options = [
    ["", "All"],
    ...ordered(node.items).map(([name, count]) => [name, `${number(count)} ${name}`]),
  ];
  const item = (each) =>
    h(
      "li",
      { key: each.step },
      h(
        "a",
        { href: stepLink(each.step), "aria-label": `${each.step}, ${each.status}` },
        icon(each.status),
        h("span.id", each.step.slice(node.step.length)),
        each.error && h("span.soft", each.error.message),
      ),
    );
  return section(
    "Items",
    progress(node.items),
    choices("Items by status", "items", route.items, options, { from: "" }),
    h("ul.items", page.map(item)),
    pager("from", Number(route.from) || 0, ITEMS, matching),
  );
}

function attempt(span) {
  const { outcome, kind } = span;
  const open = ["question", "wait"].includes(kind)
    ? "waiting"
    : ["backoff", "delay"].includes(kind)
      ? "delayed"
      : "running";
  const look =
    outcome === null
      ? open
      : CUT_SHORT.includes(outcome)
        ? "cancelled"
        : !FAULTLESS.includes(outcome)
          ? "failed"
          : open === "delayed"
            ? open
            : "succeeded";
  const said = [
    outcome && outcome !== "ok" && spaced(outcome),
    span.agent && `by ${span.agent}`,
    priced(span.cost),
  ];
  return h(
    "li",
    { key: span.id },
    icon(look),
    h(
      "span",
      kind === "attempt"
        ? ["call ", h("span.id", span.name)]
        : span.child
          ? ["child run ", runLink(span.child)]
          : span.name,
    ),
    h("span.number.soft", duration((span.end ?? now()) - span.start)),
    h("small", said.filter(Boolean).join(" · ")),
    span.error && h("small.fault", span.error),
  );
}
