// One question, with all that a person needs in order to settle it.

import { post, runPath, signer } from "./api.js";
import { dialog, form, labelled, toast } from "./dialog.js";
import { h } from "./dom.js";
import { effect, fields, runLink, section, tag, time } from "./parts.js";
import { refresh } from "./route.js";
import { answerControl, control, ticks } from "./schemaform.js";
import { code, named } from "./values.js";
import { counted, toolName } from "./words.js";

const CONSEQUENCES = {
  read: "It only reads.",
  write: "It changes something.",
  irreversible: "It cannot be taken back, or is seen outside.",
};
const LONGEST_HEADLINE = 140;
const OUTCOMES = [
  ["succeeded", "It took effect: go on as if it had succeeded"],
  ["failed", "It did not take effect: treat it as failed"],
  ["retry", "Call it again, even if that does it twice"],
];

export function headline(question) {
  const tool = question.tool && toolName(question.tool);
  if (question.kind === "approval")
    return `Approve ${tool ?? `a plan with ${counted(question.calls.length, "side effect")}`}`;
  if (question.kind === "unknown_outcome") return `Did ${tool} take effect?`;
  const [line] = question.text.split("\n");
  return line.length > LONGEST_HEADLINE ? `${line.slice(0, LONGEST_HEADLINE - 1)}…` : line;
}

export const kindTag = (question) =>
  question.kind === "unknown_outcome"
    ? tag(question.kind, "unknown")
    : (question.kind === "approval" && effect(question.effect)) || tag(question.kind);

const call = ({ tool, effect: kind, args }, note) =>
  h(
    "div.call",
    { class: `is-${kind}` },
    h("header", h("strong.id", toolName(tool)), effect(kind), h("span.soft", note ?? CONSEQUENCES[kind])),
    named(args),
  );

function subject(question) {
  if (question.kind === "clarification") {
    const beliefs = !question.step && question.args?.beliefs;
    const side = (belief) => [
      h("dt", belief.author),
      h(
        "dd",
        code(belief.value),
        belief.evidence != null && h("div.soft", "Evidence: ", code(belief.evidence)),
      ),
    ];
    return Array.isArray(beliefs) && section("Beliefs", h("dl.named", beliefs.map(side)));
  }
  if (question.tool) return call(question);
  return question.calls.map((each) =>
    call(each, `step ${each.step}${each.digest ? "" : ". Not covered: its arguments are not known yet."}`),
  );
}

/** `done` is called once the word is recorded. */
export function card(question, done) {
  const path = `${runPath(question.run_id)}/questions/${encodeURIComponent(question.id)}`;
  const say = async (verb, body, told) => {
    await post(`${path}/${verb}`, { ...body, by: signer() });
    toast(`${told} ${question.id} of run ${question.run_id}.`);
    done();
    refresh();
  };
  return h(
    "div.question",
    fields(
      question.text !== headline(question) && ["Question", question.text],
      ["Why", !question.text.includes(question.why) && question.why],
      ["Goal", question.goal],
      [
        "Run",
        [
          runLink(question.run_id, question.step),
          h("span.soft", ` in ${question.app}`, question.step && `, step ${question.step}`),
        ],
      ],
      ["Asked by", question.child && ["child run ", runLink(question.child.run_id)]],
      ["For", Object.keys(question.principal).length > 0 && code(question.principal)],
      ["Expires", question.expires_at && new Date(question.expires_at * 1000).toLocaleString()],
    ),
    subject(question),
    question.kind === "approval" ? verdictForm(say) : answerForm(question, say),
  );
}

export const asked = (question) => h("span.soft", time(question.asked_at));

function verdictForm(say) {
  // Enter in this field must not approve, which the form's first button would do.
  const reason = h("input", {
    type: "text",
    onkeydown: (event) => event.key === "Enter" && event.preventDefault(),
  });
  // Nor may the second half of a double click, which could land on the next question.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  return form(
    (verb) => say(verb, { reason: reason.value }, verb === "approve" ? "Approved" : "Denied"),
    labelled(["Reason", h("span.soft", " (optional)")], reason),
    [
      h("button.primary", { value: "approve", "data-key": "a", onclick }, "Approve"),
      h("button.danger", { value: "deny", "data-key": "d", onclick }, "Deny"),
    ],
  );
}

function answerForm(question, say) {
  const answer =
    question.kind === "unknown_outcome" ? outcomeControl(question.schema) : answerControl(question.schema);
  const send = () => say("answer", { value: answer.read() ?? null }, "Answered");
  return form(send, h("div", { "data-key": "a" }, answer.element), h("button.primary", "Answer"));
}

function outcomeControl(schema) {
  const outcome = ticks({ title: "What happened?", required: true, schema: {} }, OUTCOMES, "radio");
  const whole = (schema.anyOf ?? schema.oneOf).find((option) => option.properties);
  const result = control({ ...whole.properties.value, title: "Its result" }, schema, "", false, 1);
  const extra = h("fieldset.members", { hidden: true, disabled: true }, result.element);
  const onchange = () => (extra.hidden = extra.disabled = outcome.read() !== "succeeded");
  const read = () => {
    const value = extra.hidden ? undefined : result.read();
    return value === undefined ? outcome.read() : { outcome: "succeeded", value };
  };
  return { element: h("div", { onchange }, outcome.element, extra), read };
}

/** It stays on this question whatever the run does meanwhile. */
export function review(question) {
  dialog(headline(question), (close) => card(question, close))
    .querySelector("h2")
    .focus();
}
