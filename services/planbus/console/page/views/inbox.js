// Approvals and questions. The one on show changes only when its reader moves on.

import { get } from "../api.js";
import { h, kept } from "../dom.js";
import { brief } from "../json.js";
import { empty, runLink } from "../parts.js";
import { asked, card, headline, kindTag } from "../question.js";
import { amend, changed, link } from "../route.js";

const LIMIT = 100;

export const title = () => "Inbox";
export const concerns = ({ questions }) => questions;

const address = (question) => ({ run: question?.run_id ?? "", question: question?.id ?? "" });
const keyOf = (question) => `${question.run_id} ${question.id}`;
// With no router running, a word is stored and its question stays open.
const said = new Set();

export async function load(route) {
  const page = await get("v1/questions", { limit: LIMIT, cursor: route.cursor });
  const first = page.questions.find((question) => !said.has(keyOf(question)));
  return { ...page, chosen: route.question ? `${route.run} ${route.question}` : first && keyOf(first) };
}

export function draw({ questions, next, chosen }, route) {
  const shown = questions.find((question) => keyOf(question) === chosen);
  // Or the next refresh could put another question under the reader's finger.
  if (shown && !route.question) history.replaceState(null, "", changed(address(shown)));
  if (!questions.length && !route.cursor) {
    if (route.question) history.replaceState(null, "", link("inbox"));
    return h(
      "div.card",
      empty("Nothing is waiting for you", "Approvals and questions appear here as runs ask them."),
    );
  }
  const moveOn = () => {
    said.add(chosen);
    const at = questions.indexOf(shown);
    amend(
      address(
        [...questions.slice(at), ...questions.slice(0, at)].find((question) => !said.has(keyOf(question))),
      ),
    );
  };
  return h(
    "div.split.leading",
    h(
      "nav.card.entries",
      { "aria-label": "Open questions" },
      route.cursor && h("a.entry", { key: "first", href: link("inbox") }, "Back to the oldest"),
      questions.map((question) => entry(question, question === shown)),
      next !== null &&
        h("a.entry", { key: "next", href: link("inbox", { cursor: next }) }, "Later questions"),
    ),
    h(
      "article.card.panel",
      { key: chosen },
      shown
        ? [h("header", h("h1", headline(shown)), asked(shown)), kept(chosen, () => card(shown, moveOn))]
        : route.question
          ? empty(
              "This question is no longer open",
              "See how it ended in run ",
              runLink(route.run ?? ""),
              ", or press ",
              h("kbd", "j"),
              " for the next.",
            )
          : empty("Your words are stored", "These questions close once a router has acted on them."),
    ),
  );
}

const entry = (question, current) =>
  h(
    "a.entry",
    {
      key: keyOf(question),
      href: changed(address(question)),
      "data-row": "follow",
      "aria-current": current && "true",
    },
    h("div", h("strong", headline(question)), kindTag(question)),
    question.kind !== "clarification" && question.args && h("p.id", brief(question.args)),
    h("div", h("p.soft", question.goal?.slice(0, 200) || question.run_id), asked(question)),
  );
