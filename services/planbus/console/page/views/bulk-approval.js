// Approves or denies many questions at once. The dialog shows each in full, and sends just those.

import { post, signer } from "../api.js";
import { dialog, form, notify, reasonField } from "../dialog.js";
import { h, show } from "../dom.js";
import { counted } from "../format.js";
import { problem, runLink } from "../parts.js";
import { details, headline, markSent, signature } from "../question.js";
import { refresh } from "../route.js";

export function reviewMany(questions) {
  const [reason, place] = [h("input", { type: "text" }), h("div")];
  const count = counted(questions.length, "approval");
  const send = async (verb) => {
    const told = verb === "approve" ? "Approved" : "Denied";
    const named = questions.map(({ run_id, id }) => ({ run_id, question: id }));
    const body = { questions: named, reason: reason.value, by: signer() };
    const result = await post(`v1/bulk/${verb}`, body).finally(refresh);
    for (const { run_id, question } of result.done) markSent({ run_id, id: question }, told);
    const refused = [...result.failed, ...result.skipped];
    const summary = `${told} ${result.done.length} of ${questions.length}.`;
    if (!element.open) return notify(refused.length ? "failed" : "succeeded", summary, refused.map(refusal));
    show(place, outcome(summary, refused, element));
    element.querySelector("h2").focus();
  };
  const each = (question) => h("li", h("h3", headline(question)), details(question));
  // The buttons come after the last call, so that nobody reaches them without passing every one.
  place.append(
    form(
      count,
      send,
      [h("ol.chosen", questions.map(each)), signature(), reasonField(reason)],
      [
        h("button.primary", { value: "approve" }, `Approve ${questions.length}`),
        h("button.danger", { value: "deny" }, `Deny ${questions.length}`),
      ],
    ),
  );
  const element = dialog(`Review ${count}`, () => place);
  element.querySelector("h2").focus();
}

const refusal = ({ run_id: run, note }) => h("small", "Run ", runLink(run), `: ${note}`);

const outcome = (summary, refused, element) =>
  h(
    "div.question",
    h("strong", { role: "status" }, summary),
    refused.length > 0 && problem(`${refused.length} refused`, refused.map(refusal)),
    h("p", h("button", { onclick: () => element.close() }, "Done")),
  );
