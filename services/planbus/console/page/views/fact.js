// One fact: its value, the beliefs behind it, why it is so, and what it was before.

import { h } from "../dom.js";
import { brief, isSame } from "../json.js";
import { factLink, fields, problem, runLink, section, tag, time } from "../parts.js";
import { changed, link } from "../route.js";
import { block, code } from "../values.js";
import { counted, now, toolName } from "../format.js";

const STOPS = {
  seen: "shown above",
  depth: "not followed further",
  size: "not followed further",
  absent: "it was absent",
  gone: "no longer stored",
  unreadable: "its run's log cannot be read",
  unknown_step: "its run has no call of that step",
};

const hasExpired = (fact) => fact.expires_at != null && fact.expires_at <= now();

export const factTags = (fact) => [
  hasExpired(fact) && tag("expired"),
  fact.disputed && (fact.settled ? tag("settled") : tag("disputed", "waiting")),
];

/** The belief that made this version, if one did. Its value need not be the fact's. */
function proposalOf(fact) {
  const last = fact.beliefs.at(-1);
  return last?.at === fact.at ? last : null;
}

/** Who gave the value. It is nobody once every author has come to believe another. */
export const authorOf = (fact) =>
  proposalOf(fact) ? fact.beliefs.findLast((each) => isSame(each.value, fact.value))?.author : fact.author;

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
  const heading = h("header", h("h2.id", route.key), fact && factTags(fact), close);
  if (!fact) return [heading, h("p.soft", "There is no such key, or no such version of it.")];
  const proposal = proposalOf(fact);
  const isReplaced = history.versions?.[0].version > fact.version || (route.older && route.version);
  // The steps and facts that have been drawn in full so far.
  const above = new Set();
  return [
    heading,
    hasExpired(fact) && problem("Expired", "This value no longer holds."),
    isReplaced &&
      h("p.soft", h("a", { href: changed({ version: "", older: "" }) }, "Show the latest version")),
    fact.deleted ? problem("Deleted", "This version is the key's deletion.") : block(fact.value),
    fields(
      ["Version", `${fact.version}, at revision ${fact.revision}`],
      proposal
        ? ["Last belief", [time(fact.at), ` from ${proposal.author}`]]
        : ["Written", [time(fact.at), ` by ${fact.author}`]],
      [hasExpired(fact) ? "Expired" : "Expires", fact.expires_at && time(fact.expires_at)],
      ...(trail.sides.length ? [] : grounds(fact)),
      [fact.settled ? "Settled" : "Dispute", fact.disputed && fact.reason],
    ),
    trail.sides.length > 0 &&
      section(
        "Beliefs",
        trail.sides.map((side) => belief(side, fact, above)),
      ),
    (trail.step || proposal) &&
      section(
        "Why it is so",
        proposal && h("p", standing(fact)),
        trail.step && h("ul.trail", source(trail, above)),
      ),
    history.versions && section("History", versions(history, fact, route)),
  ];
}

function standing(fact) {
  const author = authorOf(fact);
  const said = author ? `${brief(fact.value)} is what ${author} said.` : "No belief has this value.";
  return fact.disputed && !fact.settled
    ? `${said} The key keeps its value until the dispute is settled.`
    : said;
}

const source = ({ step, fact }, above) =>
  stepTrail(step, proposalOf(fact) ? "The value is from" : "Written by", above);

const belief = ({ belief: claim, holds, step }, fact, above) =>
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
    step && h("ul.trail", stepTrail(step, "Said by", above)),
  );

/** The server may have reached it first by way of a run or a key that this reader does not see. */
function stopOf({ stop }, name, above) {
  if (!stop) above.add(name);
  return stop && ` (${STOPS[stop === "seen" && !above.has(name) ? "depth" : stop]})`;
}

function stepTrail(trail, role, above) {
  const { approval } = trail;
  const stop = stopOf(trail, `step ${trail.run_id} ${trail.step}`, above);
  const below = [
    ...trail.relied_on.map((each) => factTrail(each, above)),
    ...trail.inputs.map((each) => stepTrail(each, "After", above)),
    ...trail.items.map((each) => stepTrail(each, "Item", above)),
    trail.more_items > 0 && h("li.soft", `and ${counted(trail.more_items, "more item")}`),
  ];
  return h(
    "li",
    h(
      "p",
      role === "Item" ? "Item " : `${role} step `,
      h("a.id", { href: link("run", { id: trail.run_id, step: trail.step }) }, trail.step),
      h("span.soft", trail.tool && ` (${toolName(trail.tool)})`, stop),
    ),
    role.endsWith(" by") && trail.goal && h("small", `Goal: ${trail.goal}`),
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

function factTrail(trail, above) {
  const stop = stopOf(trail, `fact ${trail.scope} ${trail.version} ${trail.key}`, above);
  const side = ({ belief: claim, step }) =>
    step && stepTrail(step, `${brief(claim.value)} was said by`, above);
  const below = [...trail.sides.map(side), trail.step && source(trail, above)];
  return h(
    "li",
    h(
      "p",
      "Relied on ",
      factLink(trail.key, trail.scope),
      h("span.soft", trail.fact ? ` = ${brief(trail.fact.value)}` : stop),
    ),
    below.some(Boolean) && h("ul", below),
  );
}

function changeIn(fact) {
  const proposal = proposalOf(fact);
  return proposal ? `${proposal.author} said ${brief(proposal.value, 30)}` : fact.author;
}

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
        factTags(fact),
        h("span.soft", changeIn(fact), " · ", time(fact.at)),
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
