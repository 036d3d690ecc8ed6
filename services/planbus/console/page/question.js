// One question, with all that a person needs in order to answer it.

import { get, may, post, runPath, signer } from "./api.js";
import { dialog, form, labelled, toast } from "./dialog.js";
import { h, kept, show } from "./dom.js";
import { exactJson } from "./json.js";
import { Refresher } from "./live.js";
import { effect, fields, runLink, section, tag, time } from "./parts.js";
import { refresh } from "./route.js";
import { answerControl, control, ticks } from "./schemaform.js";
import { code, named } from "./values.js";
import { counted, toolName } from "./format.js";

const CONSEQUENCES = {
  read: "It only reads.",
  write: "It changes something.",
  irreversible: "It cannot be taken back, or is seen outside.",
};
const MAX_HEADLINE_LENGTH = 140;
const OUTCOMES = [
  ["succeeded", "It took effect: go on as if it had succeeded"],
  ["failed", "It did not take effect: treat it as failed"],
  ["retry", "Call it again, even if that does it twice"],
];
const TONES = { approved: "succeeded", answered: "succeeded", denied: "failed", expired: "failed" };
const DIALOG_POLL_MS = 1000;

export const keyOf = (question) => `${question.run_id} ${question.id}`;
const pathOf = (run, id, area) => `${runPath(run, area)}/questions/${encodeURIComponent(id)}`;

/** Gives `{question, closed}`, which is what a card shows. */
export const loadQuestion = (run, id) => get(pathOf(run, id, "page"));

// The responses sent from this page. With no router running, a response is stored and its question stays open.
const sent = new Map();

export function headline(question) {
  const tool = question.tool && toolName(question.tool);
  if (question.kind === "approval")
    return `Approve ${tool ?? `a plan with ${counted(question.calls.length, "side effect")}`}`;
  if (question.kind === "unknown_outcome") return `Did ${tool} take effect?`;
  const [line] = question.text.split("\n");
  return line.length > MAX_HEADLINE_LENGTH ? `${line.slice(0, MAX_HEADLINE_LENGTH - 1)}…` : line;
}

export const kindTag = (question) =>
  question.kind === "unknown_outcome"
    ? tag(question.kind, "unknown")
    : (question.kind === "approval" && effect(question.effect)) || tag(question.kind);

export const closedTag = ({ how }) => tag(how === "void" ? "withdrawn" : how, TONES[how]);

const call = ({ tool, effect: kind, args, unstated }, note) =>
  h(
    "div.call",
    { class: `is-${kind}` },
    h("header", h("strong.id", toolName(tool)), effect(kind), h("span.soft", note ?? CONSEQUENCES[kind])),
    named(args),
    unstated &&
      h(
        "p",
        "And the tool's own defaults, which are not shown, for ",
        h("code", unstated.map(exactJson).join(", ")),
      ),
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
  if (question.tool) return call({ ...question, unstated: question.calls[0]?.unstated });
  return question.calls.map((each) =>
    call(each, `step ${each.step}${each.digest ? "" : ". Not covered: its arguments are not known yet."}`),
  );
}

/**
 * A closed question's card stays, with how it closed and `onward`. `done` is called when the server has
 * accepted this user's response.
 */
export function card({ question, closed }, { onward, done }) {
  const key = keyOf(question);
  const what = `Question ${question.id} of run ${question.run_id}`;
  const say = async (verb, body, told) => {
    try {
      await post(`${pathOf(question.run_id, question.id)}/${verb}`, { ...body, by: signer() });
      sent.set(key, told);
      toast(`${told} ${question.id} of run ${question.run_id}.`);
      done?.();
    } finally {
      refresh();
    }
  };
  const makeForm = () => {
    if (question.kind === "approval")
      return may("approver") ? verdictForm(what, say) : h("p.soft", "It waits for an approver.");
    return may("client", "approver")
      ? answerForm(what, question, say)
      : h("p.soft", "It waits for an answer.");
  };
  const ending = closed ? closing(closed) : sent.has(key) && pending(sent.get(key));
  return h(
    "div.question",
    { key },
    kept("details", () => details(question)),
    // If someone else closes it, the field keeps its focus, or further typing would trigger shortcuts.
    h("fieldset.settle", { class: ending && "closed", disabled: sent.has(key) }, kept("form", makeForm)),
    h("div", { role: "status" }, ending),
    ending && onward,
  );
}

function closing({ how, by, value, reason }) {
  const [heading, more] = {
    approved: [`Approved by ${by}`, reason],
    denied: [`Denied by ${by}`, reason],
    answered: [`Answered by ${by}`, code(value ?? null)],
    expired: ["Expired", "Nobody approved it in time, so it is refused."],
    void: [
      "Withdrawn",
      "The run no longer asks this: it has stopped, changed its plan or found out by itself.",
    ],
  }[how];
  return h(
    "div.closing",
    { class: `is-${TONES[how] ?? "plain"}` },
    h("strong", heading),
    more && h("p", more),
  );
}

const pending = (told) =>
  h(
    "div.closing.is-waiting",
    h("strong", `${told} here, and stored`),
    h("p", "The question closes once a router has acted on that."),
  );

function details(question) {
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
  );
}

export const asked = (question, label) => h("span.soft", label, time(question.asked_at));

function verdictForm(what, say) {
  const reason = h("input", { type: "text" });
  return form(
    what,
    (verb) => say(verb, { reason: reason.value }, verb === "approve" ? "Approved" : "Denied"),
    labelled(["Reason", h("span.soft", " (optional)")], reason),
    [
      h("button.primary", { value: "approve", "data-key": "a" }, "Approve"),
      h("button.danger", { value: "deny", "data-key": "d" }, "Deny"),
    ],
  );
}

function answerForm(what, question, say) {
  const answer =
    question.kind === "unknown_outcome" ? outcomeControl(question.schema) : answerControl(question.schema);
  const send = () => say("answer", { value: answer.read() ?? null }, "Answered");
  return form(what, send, h("div", { "data-key": "a" }, answer.element), h("button.primary", "Answer"));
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

/** The dialog stays on this question, whatever the run does meanwhile. */
export function review(question) {
  const place = h("div");
  const element = dialog(headline(question), () => place);
  const draw = (state) => show(place, card(state, { done: () => element.close() }));
  const watcher = new Refresher(async () => {
    // During an outage the card stays as it is, and the bar says that the page is not live.
    const state = await loadQuestion(question.run_id, question.id).catch(() => null);
    if (state) draw(state);
    return element.open && !state?.closed ? DIALOG_POLL_MS : null;
  });
  draw({ question });
  element.querySelector("h2").focus();
  watcher.now();
}
