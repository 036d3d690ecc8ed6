// One step or item: its reason, arguments, result and attempts.

import { get, runPath } from "../api.js";
import { h } from "../dom.js";
import {
  choices,
  effect,
  fields,
  icon,
  moment,
  offsetOf,
  pager,
  problem,
  runLink,
  section,
} from "../parts.js";
import { headline, review } from "../question.js";
import { changed } from "../route.js";
import { block, shown, shownByName } from "../values.js";
import { duration, now, priced, spaced, toolName } from "../format.js";
import { ordered, progress, reason, remarks, stateIcon, stateTag, waitsFor, words } from "./states.js";

const ITEMS = 20;
const KINDS = {
  "@prompt": { kind: "A prompt to the small model", title: "Prompt", name: "prompt" },
  "@wait": { kind: "A wait for a fact", title: "Fact", name: "fact" },
};
const FAULTLESS = ["ok", "reused", "skipped", "asked", "approved", "answered"];
const CUT_SHORT = ["void", "withdrawn", "cancelled", "abandoned", "outdated"];
export const stepLink = (step) => changed({ step, items: "", from: "" });

export function stepPanel(run, detail, route) {
  const close = h(
    "a.bare",
    { href: stepLink(""), "aria-label": "Close the step", "data-key": "Escape" },
    "✕",
  );
  if (detail.missing) return [h("header", h("h2.id", route.step), close), h("p.soft", detail.missing)];
  const { node, question } = detail;
  const whole = (pick) => () =>
    get(`${runPath(run.run_id, "page")}/step`, { step: node.step, whole: true }).then(pick);
  const steps = (...keys) =>
    keys[0] && keys.map((key, index) => [index > 0 && ", ", h("a.id", { href: stepLink(key) }, key)]);
  const tool = [
    h("span.id", { title: detail.description }, toolName(node.tool)),
    " ",
    !node.child && effect(detail.effect),
  ];
  return [
    h("header", h("h2.id", node.step), stateTag(node.status), close),
    node.why && h("p.why", node.why),
    fields(
      Object.hasOwn(KINDS, node.tool) ? ["Kind", KINDS[node.tool].kind] : ["Tool", tool],
      ["Item of", steps(detail.parent)],
      ["Undoes", steps(detail.undoes)],
      ["After", steps(...(node.needs ?? []))],
      ["When", node.when?.map((each) => h("p.id", each))],
      ["Skipped", node.skipped && `as ${node.skipped}`],
      ...(node.hold ? holding(node.hold) : []),
      ["Undo", detail.undo && [steps(detail.undo.step), " ", stateTag(detail.undo.status)]],
      ["Child run", node.child && runLink(node.child)],
      ["Progress", node.progress?.message],
      ["Corrected by", detail.corrected_by.join(", ")],
      ["Cost", priced(detail.cost)],
      ["Note", remarks({ ...node, items: null, hold: null, corrected: false, attempts: 0 }).join(", ")],
    ),
    node.error && problem(node.error.code, node.error.message),
    question && h("button.primary.asks", { onclick: () => review(question) }, `${headline(question)}…`),
    node.items && items(detail, route),
    detail.planned
      ? correction(detail, whole)
      : given(
          detail,
          whole((it) => it.arguments),
        ),
    detail.fits &&
      section(
        "Its value must fit",
        shown(
          detail.fits,
          whole((it) => it.fits),
        ),
      ),
    detail.result &&
      section(
        "Result",
        shown(
          detail.result,
          whole((it) => it.result),
        ),
      ),
    attempts(detail),
    h(
      "details",
      h("summary", "Definition"),
      shown(
        detail.definition,
        whole((it) => it.definition),
      ),
    ),
    detail.earlier
      .map((calls, index) =>
        earlier(
          calls,
          whole((it) => it.earlier[index].arguments),
        ),
      )
      .reverse(),
  ];
}

const holding = (hold) => [
  ["Waits for", waitsFor(hold)],
  ["Paused by", hold.pause && [hold.pause.by, hold.pause.reason].filter(Boolean).join(": ")],
  ["Since", moment(hold.since)],
  ["Until", moment(hold.until) || (hold.kind === "fact" && "no timeout of its own")],
];

/** What a call is given. A prompt and a wait have one text in place of arguments. */
function given({ tool, arguments: values, resolved }, whole) {
  const { title = "Arguments", name } = Object.hasOwn(KINDS, tool) ? KINDS[tool] : {};
  return section(
    resolved ? title : `${title}, as planned`,
    name && !values.cut ? block(values.value[name]) : shownByName(values, whole),
  );
}

/** Until its call has been made, a correction may still need another person's approval. */
const correction = ({ node, arguments: values, planned }, whole) => [
  section(
    `Arguments, as ${node.attempts || node.reused ? "approved" : "corrected"}`,
    shownByName(
      values,
      whole((it) => it.arguments),
    ),
  ),
  section(
    "Arguments, as planned",
    shownByName(
      planned,
      whole((it) => it.planned),
    ),
  ),
];

const attempts = ({ attempts: spans }) =>
  spans.length > 0 && section("Attempts", h("ol.attempts", spans.map(attempt)));

const earlier = (calls, whole) =>
  h(
    "section.earlier",
    { key: calls.version, "aria-label": `In version ${calls.version}` },
    h("h3", `Before a revision: as in version ${calls.version}, with `, h("span.id", toolName(calls.tool))),
    given(calls, whole),
    attempts(calls),
  );

function items({ node, items: page, matching }, route) {
  const options = [["", "All"], ...ordered(node.items).map(([state, , text]) => [state, text])];
  const item = (each) =>
    h(
      "li",
      { key: each.step },
      h(
        "a",
        { href: stepLink(each.step), "aria-label": `${each.step}, ${words(each.status)}` },
        stateIcon(each.status),
        h("span.id", each.step.slice(node.step.length)),
        reason(each) && h("span.soft", reason(each)),
      ),
    );
  return section(
    "Items",
    progress(node.items),
    choices("Items by status", "items", route.items, options, { from: "" }),
    page.length ? h("ul.items", page.map(item)) : h("p.soft", noItems(matching, route)),
    pager("from", offsetOf(route.from), ITEMS, matching),
  );
}

function noItems(matching, { items: state }) {
  if (matching > 0) return "The list ends before this page.";
  return state ? `No item is in the state “${words(state)}” now.` : "It has no items.";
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
    kind === "prompt" && span.detail.split(",")[0],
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
