// The forms that approve, deny or answer a question, and what has been typed into them.

import { BoundedMap } from "./bounded.js";
import { correction } from "./correction.js";
import { form, reasonField } from "./dialog.js";
import { h, show } from "./dom.js";
import { exactJson } from "./json.js";
import { control, resolved, swappable, ticks } from "./schemaform.js";

const MAX_DRAFTS = 200;
const OUTCOMES = [
  ["succeeded", "It took effect: go on as if it had succeeded"],
  ["failed", "It did not take effect: treat it as failed"],
  ["retry", "Call it again, even if that does it twice"],
];

// The controls that were touched, by question. Only in memory, since any of them may hold a secret.
const drafts = new BoundedMap(MAX_DRAFTS);
const draftKey = (question, id = question.id) => `${question.run_id} ${id}`;

/** The draft of an approval that did not count goes on to the question that has taken its place. */
function draftOf(question, make) {
  const { earlier, args } = question;
  const refused = earlier?.refusal && drafts.get(draftKey(question, earlier.question));
  const found = drafts.get(draftKey(question)) ?? (refused?.args === exactJson(args) && refused);
  if (found && !found.element.isConnected) return found;
  return { ...make(), args: exactJson(args) };
}

/**
 * `say(verb, body, told)` sends the response. `load` fetches the question's state, with what only a
 * correction or an unknown outcome needs.
 */
export function responseForm(question, say, load) {
  const what = `Question ${question.id} of run ${question.run_id}`;
  const key = draftKey(question);
  const isApproval = question.kind === "approval";
  const draft = draftOf(question, () => (isApproval ? verdictControls : answerControls)(question, load));
  const send = async (...response) => {
    await say(...response);
    drafts.delete(key);
  };
  const keep = () => drafts.set(key, draft);
  const answer = async () => send("answer", { value: (await draft.read()) ?? null }, "Answered");
  return h(
    "div",
    { oninput: keep, onclick: keep },
    isApproval
      ? verdictForm(what, draft, send)
      : form(what, answer, draft.element, h("button.primary", "Answer")),
  );
}

function verdictControls({ tool, args }, load) {
  const reason = h("input", { type: "text" });
  const corrected = args && !tool.endsWith(":@run") ? correction(args, load) : null;
  return {
    element: h("div", corrected?.element, reasonField(reason)),
    reason,
    read: () => corrected?.read(),
  };
}

function verdictForm(what, { element, reason, read }, send) {
  const approve = h("button.primary", { value: "approve", "data-key": "a" });
  const deny = h("button.danger", { value: "deny", "data-key": "d", formnovalidate: true }, "Deny");
  const relabel = () => {
    try {
      show(approve, read() ? "Approve as corrected" : "Approve");
    } catch {
      show(approve, "Approve as corrected");
    }
  };
  const act = (verb) => {
    if (verb === "deny") return send(verb, { reason: reason.value }, "Denied");
    const args = read();
    return send("approve", { reason: reason.value, args }, args ? "Corrected" : "Approved");
  };
  relabel();
  const body = h("div", { oninput: relabel, onchange: relabel, onclick: relabel }, element);
  return form(what, act, body, [approve, deny]);
}

function answerControls({ kind, schema }, load) {
  const answer =
    kind === "unknown_outcome"
      ? outcomeControl(schema, load)
      : swappable(schema ?? { type: "string" }, schema, "Your answer");
  return { element: h("div", { "data-key": "a" }, answer.element), read: answer.read };
}

/** With no result, the step's result is null. If the plan reads that result, the user must agree to it. */
function outcomeControl(schema, load) {
  const outcome = ticks({ title: "What happened?", required: true, schema: {} }, OUTCOMES);
  const { value } = (schema.anyOf ?? schema.oneOf).find((option) => option.properties).properties;
  const result = control({ ...value, title: "Its result" }, schema, "", false, 1);
  const [warning, anyway] = [h("div"), h("input", { type: "checkbox" })];
  const extra = h("fieldset.members", { hidden: true, disabled: true }, result.element, warning);
  let uses = resolved(value, schema).type === "null" ? [] : null;
  const learnUses = async () => {
    const found = uses ?? (await load()).result_uses;
    if (!uses && found.length) warning.append(resultWarning(found, anyway));
    uses = found;
  };
  const onchange = () => {
    extra.hidden = extra.disabled = outcome.read() !== "succeeded";
    if (!extra.hidden) return learnUses();
  };
  const read = async () => {
    if (extra.hidden) return outcome.read();
    const given = result.read();
    if (given !== undefined) return { outcome: "succeeded", value: given };
    await learnUses();
    if (uses.length && !anyway.checked) throw new Error("Give its result, or tick “Go on without a result”.");
    return "succeeded";
  };
  return { element: h("div", { onchange }, outcome.element, extra), read };
}

const resultWarning = (uses, anyway) =>
  h(
    "div.problem.is-waiting",
    h("strong", "The run needs this result"),
    h("p", `It is read by ${uses.join(", ")}. If you give none it is null, and the run may fail.`),
    h("label.tick", anyway, "Go on without a result"),
  );
