// Approvals and questions. The selected one changes only when the user moves on, even if someone else answers
// it. A narrow screen has either the list or one question.

import { get, may, me, unlessMissing } from "../api.js";
import { h, show } from "../dom.js";
import { tenantOf } from "../format.js";
import { brief } from "../json.js";
import { empty, filter, tag, unlessRefused } from "../parts.js";
import { asked, card, closedTag, headline, isSent, keyOf, kindTag, loadQuestion } from "../question.js";
import { changed } from "../route.js";
import { reviewMany } from "./bulk-approval.js";

const [LIMIT, MAX_PAGES] = [100, 10];
const NARROW = matchMedia("(max-width: 860px)");
const UNSELECTED = { run: "", question: "", onward: "" };

// The keys of the ticked rows. Each is of a row that is in the list.
let ticked = new Set();
let lastShown;

export const title = () => "Inbox";
export const concerns = ({ questions }) => questions;

const linkTo = (question, more) =>
  changed({ ...UNSELECTED, run: question.run_id, question: question.id, ...more });
const byAge = (one, other) =>
  one.asked_at - other.asked_at || keyOf(one).localeCompare(keyOf(other), "en", { numeric: true });
const isSame = (one, other) => Boolean(other) && keyOf(one) === keyOf(other);

async function list({ tenant, app, tool }, cursor) {
  const query = { tenant: tenant?.trim(), app: app?.trim(), tool: tool?.trim(), limit: LIMIT, cursor };
  return { questions: [], next: null, ...(await get("v1/questions", query).catch(unlessRefused)) };
}

const liesBeyond = ({ questions, next }, shown) =>
  shown && next !== null && !questions.some((each) => isSame(each, shown) || byAge(each, shown) > 0);

/** `onward` in the address asks for an open question: the named one, or else the next that there is. */
export async function load(route) {
  let { cursor } = route;
  let [page, chosen] = await Promise.all([
    list(route, cursor),
    route.question && loadQuestion(route.run ?? " ", route.question).catch(unlessMissing),
  ]);
  for (let left = MAX_PAGES; left && liesBeyond(page, chosen?.question); left--)
    page = await list(route, (cursor = page.next));
  if (route.onward ? !chosen?.question || chosen.closed : !chosen && !NARROW.matches) {
    const open = page.questions.filter((each) => !isSent(each) && !isSame(each, chosen?.question));
    const question = open.find((each) => chosen?.question && byAge(each, chosen.question) > 0) ?? open[0];
    chosen = question && { question };
  }
  return { ...page, cursor, chosen };
}

export function draw(data, route) {
  const shown = data.chosen?.question;
  // Otherwise the next refresh could replace the question that the user is about to answer.
  if (shown) history.replaceState(history.state, "", linkTo(shown, { cursor: data.cursor }));
  ticked = new Set(
    data.questions
      .filter(isTickable)
      .map(keyOf)
      .filter((key) => ticked.has(key)),
  );
  const isListed = !shown || data.questions.some((each) => isSame(each, shown));
  const rows = isListed ? data.questions : withRow(data.questions, shown);
  return [
    toolbar(data, route),
    data.chosen || rows.length || data.cursor || data.next !== null
      ? h(
          "div.split.leading",
          { class: data.chosen && "reading" },
          h("nav.card.entries", { "aria-label": "Open questions" }, entries(rows, data)),
          data.chosen && panel(data.chosen, following(rows, data), hasFilter(route)),
        )
      : h("div.card", nothing(data, route)),
  ];
}

/** A question is read from its top, and the list is entered again where it was left. */
export function drawn(route) {
  const rows = [...document.querySelectorAll(".entries .pick")];
  if (!NARROW.matches) document.querySelector(".entry[aria-current]")?.scrollIntoView({ block: "nearest" });
  else if (document.querySelector(".reading")) document.querySelector("main").scrollTo(0, 0);
  else if (lastShown && !route.question) {
    rows.find((row) => row.dataset.at >= lastShown.asked_at)?.scrollIntoView({ block: "center" });
    lastShown = null;
  }
}

function toolbar({ questions }, route) {
  const field = (name, label, valueOf) => {
    const input = filter(route, name, label, { ...UNSELECTED, cursor: "" });
    input.setAttribute("list", `known-${name}`);
    const known = [...new Set(questions.map(valueOf))].filter(Boolean).sort();
    return [
      input,
      h(
        "datalist",
        { id: `known-${name}`, key: name },
        known.map((value) => h("option", { value })),
      ),
    ];
  };
  return h(
    "div.toolbar",
    !me.tenant && field("tenant", "Tenant", (each) => tenantOf(each.principal)),
    field("app", "App", (each) => each.app),
    field("tool", "Tool", (each) => each.tool),
  );
}

const hasFilter = ({ tenant, app, tool }) => Boolean(tenant || app || tool);

function nothing({ refused }, route) {
  if (refused) return empty("This filter cannot be used", refused);
  return hasFilter(route)
    ? empty("No open question matches", "A filter takes a whole name.")
    : empty("Nothing is waiting for you", "Approvals and questions appear here as runs ask them.");
}

/** A closed question stays in the list while it is selected, so that `j` continues from there. */
function withRow(questions, shown) {
  const later = questions.findIndex((question) => byAge(question, shown) > 0);
  return questions.toSpliced(later < 0 ? questions.length : later, 0, shown);
}

/** The address of the next open question, which after the last is the oldest. */
function following(rows, { chosen, cursor, next }) {
  const at = rows.findIndex((each) => isSame(each, chosen.question));
  const first = (some) => some.filter((each) => !isSent(each)).map((each) => linkTo(each, { onward: 1 }))[0];
  const page = (start) => changed({ ...UNSELECTED, cursor: start, onward: 1 });
  return (
    first(rows.slice(at + 1)) ??
    (next !== null ? page(next) : cursor ? page("") : first(rows.slice(0, Math.max(at, 0))))
  );
}

function panel(chosen, href, isFiltered) {
  const shown = (lastShown = chosen.question);
  // The second tap of a double tap would skip a question unseen.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  const last = chosen.closed ? "Nothing is waiting for you now." : "This is the only one.";
  const onward = href
    ? h("a.button", { href, onclick }, "Next question")
    : h("span.soft", isFiltered ? "No other question matches." : last);
  return h(
    "article.card.panel",
    { key: shown && keyOf(shown) },
    shown
      ? [
          h("header", h("h1", headline(shown)), chosen.closed && closedTag(chosen), asked(shown, "asked ")),
          card(chosen, { onward: h("p.onward", onward.cloneNode(true)) }),
        ]
      : empty("This question cannot be shown", chosen.missing),
    h(
      "nav.dock",
      { "aria-label": "Inbox" },
      h("a.button", { key: "list", href: changed(UNSELECTED) }, "All questions"),
      onward,
      h(
        "p",
        chosen.closed ? closedTag(chosen) : shown && isSent(shown) && tag("stored"),
        chosen.closed?.by && `by ${chosen.closed.by}`,
      ),
    ),
  );
}

const isTickable = (question) => may("approver") && question.kind === "approval" && !isSent(question);

function entries(rows, data) {
  const tickable = data.questions.filter(isTickable);
  const chosen = tickable.filter((each) => ticked.has(keyOf(each)));
  const box = (label, questions) =>
    h(
      "label.box",
      h("input", {
        type: "checkbox",
        "aria-label": label,
        checked: questions.length > 0 && questions.every((each) => ticked.has(keyOf(each))),
        onchange: ({ target }) => {
          for (const each of questions) ticked[target.checked ? "add" : "delete"](keyOf(each));
          show(target.closest(".entries"), entries(rows, data));
        },
      }),
    );
  const row = (question) => {
    const state = isSame(question, data.chosen?.question) && data.chosen;
    const label = `Choose ${question.id} of run ${question.run_id}`;
    return h(
      "div.pick",
      { key: keyOf(question), "data-at": question.asked_at },
      may("approver") && (tickable.includes(question) ? box(label, [question]) : h("span.box")),
      entry(question, state),
    );
  };
  const turn = (text, cursor) => h("a.turn", { key: text, href: changed({ ...UNSELECTED, cursor }) }, text);
  return [
    may("approver") &&
      h(
        "div.picking",
        box("Choose all the approvals in this list", tickable),
        h("span.soft", `${chosen.length} of ${tickable.length} chosen`),
        h("button", { disabled: !chosen.length, onclick: () => reviewMany(chosen) }, "Review chosen…"),
      ),
    data.cursor && turn("Back to the oldest", ""),
    rows.map(row),
    !rows.length && noRows(data),
    data.next !== null && turn("Later questions", data.next),
  ];
}

function noRows({ cursor, next }) {
  if (next !== null)
    return empty("Nothing matches among these questions", "Later ones have yet to be looked through.");
  return empty(cursor ? "There are no later questions" : "No question is open");
}

const entry = (question, state) =>
  h(
    "a.entry",
    { href: linkTo(question), "data-row": "follow", "aria-current": state && "true" },
    h(
      "div",
      h("strong", headline(question)),
      question.earlier && tag(question.earlier.refusal ? "asked again" : "corrected", "waiting"),
      state.closed ? closedTag(state) : kindTag(question),
    ),
    question.kind !== "clarification" && question.args && h("p.id", brief(question.args)),
    h(
      "div",
      !me.tenant &&
        tenantOf(question.principal) &&
        h("span.tag.tenant", { title: "Tenant" }, tenantOf(question.principal)),
      h("p.soft", question.goal?.slice(0, 200) || question.run_id),
      asked(question),
    ),
  );
