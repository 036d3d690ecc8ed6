// One fact: its value, the beliefs behind it, why it is so, and what it was before.

import { h } from "../dom.js";
import { brief } from "../json.js";
import { factLink, fields, problem, runLink, section, tag, time } from "../parts.js";
import { changed, link } from "../route.js";
import { block, code } from "../values.js";
import { counted, toolName } from "../format.js";

const STOPS = {
  seen: "shown above",
  depth: "not followed further",
  size: "not followed further",
  absent: "it was absent",
  gone: "no longer stored",
  unreadable: "its run's log cannot be read",
  unknown_step: "its run has no call of that step",
};

export const disputeTag = (fact) =>
  fact.disputed && (fact.settled ? tag("settled") : tag("disputed", "waiting"));

const grounds = (claim) => [
  ["Confidence", claim.confidence != null && String(claim.confidence)],
  ["Evidence", claim.evidence != null && code(claim.evidence)],
];

export function factPanel(trail, history, route) {
  const close = h(
    "a.bare",
    {
      href: changed({ key: "", version: "", older: "" }),
      "aria-label": "Close the fact",
      "data-key": "Escape",
    },
    "✕",
  );
  const { fact } = trail;
  const heading = h("header", h("h2.id", route.key), fact && disputeTag(fact), close);
  if (!fact) return [heading, h("p.soft", "There is no such key, or no such version of it.")];
  return [
    heading,
    fact.deleted ? problem("Deleted", "This version is the key's deletion.") : block(fact.value),
    fields(
      ["Version", `${fact.version}, at revision ${fact.revision}`],
      ["Written", [time(fact.at), ` by ${fact.author}`]],
      ["Expiry", fact.expires_at && time(fact.expires_at)],
      ...(trail.sides.length ? [] : grounds(fact)),
      [fact.settled ? "Settled" : "Dispute", fact.disputed && fact.reason],
    ),
    trail.sides.length > 0 &&
      section(
        "Beliefs",
        trail.sides.map((side) => belief(side, fact)),
      ),
    trail.step && section("Why it is so", h("ul.trail", stepTrail(trail.step, "Written by"))),
    history.versions && section("History", versions(history, fact, route)),
  ];
}

const belief = ({ belief: claim, holds }, fact) =>
  h(
    "div.belief",
    h(
      "header",
      h("strong", claim.author),
      fact.settled && (holds ? tag("won", "succeeded") : tag("lost")),
      h("span.soft", time(claim.at)),
    ),
    fields(["Says", code(claim.value)], ...grounds(claim), [
      "In run",
      claim.run_id && runLink(claim.run_id, claim.step),
    ]),
  );

function stepTrail(trail, role) {
  const { approval } = trail;
  const below = [
    ...trail.relied_on.map(factTrail),
    ...trail.inputs.map((each) => stepTrail(each, "After")),
    ...trail.items.map((each) => stepTrail(each, "Item")),
    trail.more_items > 0 && h("li.soft", `and ${counted(trail.more_items, "more item")}`),
  ];
  return h(
    "li",
    h(
      "p",
      role === "Item" ? "Item " : `${role} step `,
      h("a.id", { href: link("run", { id: trail.run_id, step: trail.step }) }, trail.step),
      h("span.soft", trail.tool && ` (${toolName(trail.tool)})`, trail.stop && ` (${STOPS[trail.stop]})`),
    ),
    role === "Written by" && trail.goal && h("small", `Goal: ${trail.goal}`),
    trail.why && h("small", trail.why),
    trail.args && Object.keys(trail.args).length > 0 && h("small.id", brief(trail.args, 300)),
    approval &&
      h(
        "small",
        `Approved by ${approval.by ?? "somebody"} `,
        time(approval.at),
        approval.reason && `: ${approval.reason}`,
      ),
    below.some(Boolean) && h("ul", below),
  );
}

const factTrail = (trail) =>
  h(
    "li",
    h(
      "p",
      "Relied on ",
      factLink(trail.key, trail.scope),
      h("span.soft", trail.fact ? ` = ${brief(trail.fact.value)}` : ` (${STOPS[trail.stop]})`),
    ),
    trail.step && h("ul", stepTrail(trail.step, "Written by")),
  );

function versions({ versions: all, next }, shown, route) {
  const entry = (fact) =>
    h(
      "a.entry",
      {
        key: fact.version,
        href: changed({ version: fact.version }),
        "aria-current": fact.version === shown.version && "true",
      },
      h(
        "div",
        h("span.soft", `v${fact.version}`),
        h("p.id", fact.deleted ? "(deleted)" : brief(fact.value)),
        disputeTag(fact),
        h("span.soft", fact.author, " · ", time(fact.at)),
      ),
    );
  return [
    h("div.history", all.map(entry)),
    h(
      "div.pager",
      route.older && h("a.button", { key: "newest", href: changed({ older: "" }) }, "Newest"),
      next !== null && h("a.button", { key: "older", href: changed({ older: next }) }, "Older"),
    ),
  ];
}
