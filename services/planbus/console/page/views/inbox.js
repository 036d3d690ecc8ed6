// Approvals and questions. The selected one changes only when the user moves on, even if someone else answers
// it.

import { get, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import { brief } from "../json.js";
import { empty } from "../parts.js";
import { asked, card, closedTag, headline, keyOf, kindTag, loadQuestion } from "../question.js";
import { changed, link } from "../route.js";

const LIMIT = 100;

export const title = () => "Inbox";
export const concerns = ({ questions }) => questions;

const linkTo = (question) => changed({ run: question.run_id, question: question.id });
const byAge = (one, other) =>
  one.asked_at - other.asked_at || keyOf(one).localeCompare(keyOf(other), "en", { numeric: true });

export async function load({ cursor, run, question }) {
  const [page, named] = await Promise.all([
    get("v1/questions", { limit: LIMIT, cursor }),
    question && loadQuestion(run ?? " ", question).catch(unlessMissing),
  ]);
  return { ...page, chosen: named || (page.questions[0] && { question: page.questions[0] }) };
}

export function draw({ questions, next, chosen }, route) {
  if (!chosen && !route.cursor) {
    return h(
      "div.card",
      empty("Nothing is waiting for you", "Approvals and questions appear here as runs ask them."),
    );
  }
  const shown = chosen?.question;
  // Otherwise the next refresh could replace the question that the user is about to answer.
  if (shown && !route.question) history.replaceState(null, "", linkTo(shown));
  const isShown = (question) => Boolean(shown) && keyOf(question) === keyOf(shown);
  const rows = !shown || questions.some(isShown) ? questions : withRow(questions, shown);
  const at = rows.findIndex(isShown);
  const [following] = [...rows.slice(at + 1), ...rows.slice(0, at)];
  const onward = following
    ? h("p", h("a.button", { href: linkTo(following) }, "Next question"))
    : !route.cursor && h("p.soft", "Nothing is waiting for you now.");
  return h(
    "div.split.leading",
    h(
      "nav.card.entries",
      { "aria-label": "Open questions" },
      route.cursor && h("a.entry", { key: "first", href: link("inbox") }, "Back to the oldest"),
      rows.map((question) => entry(question, isShown(question) && chosen)),
      next !== null &&
        h("a.entry", { key: "next", href: link("inbox", { cursor: next }) }, "Later questions"),
    ),
    h(
      "article.card.panel",
      { key: shown && keyOf(shown) },
      shown
        ? [
            h(
              "header",
              h("h1", headline(shown)),
              chosen.closed && closedTag(chosen.closed),
              asked(shown, "asked "),
            ),
            card(chosen, { onward }),
          ]
        : empty(chosen ? "This question cannot be shown" : "There are no later questions", chosen?.missing),
    ),
  );
}

/** A closed question stays in the list while it is selected, so that `j` continues from there. */
function withRow(questions, shown) {
  const later = questions.findIndex((question) => byAge(question, shown) > 0);
  return questions.toSpliced(later < 0 ? questions.length : later, 0, shown);
}

const entry = (question, chosen) =>
  h(
    "a.entry",
    {
      key: keyOf(question),
      href: linkTo(question),
      "data-row": "follow",
      "aria-current": chosen && "true",
    },
    h("div", h("strong", headline(question)), chosen.closed ? closedTag(chosen.closed) : kindTag(question)),
    question.kind !== "clarification" && question.args && h("p.id", brief(question.args)),
    h("div", h("p.soft", question.goal?.slice(0, 200) || question.run_id), asked(question)),
  );
