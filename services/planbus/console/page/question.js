// One question, with all that a person needs in order to answer it.

import { consoleMay, get, may, me, post, runPath, signer } from "./api.js";
import { BoundedMap } from "./bounded.js";
import { changes } from "./correction.js";
import { dialog, toast } from "./dialog.js";
import { h, kept, show } from "./dom.js";
import { exactJson } from "./json.js";
import { Refresher } from "./live.js";
import { effect, fields, runLink, section, tag, time } from "./parts.js";
import { responseForm } from "./responses.js";
import { changed, here, link, refresh } from "./route.js";
import { code, named } from "./values.js";
import { counted, dated, tenantOf, toolName } from "./format.js";

const CONSEQUENCES = {
  read: "It only reads.",
  write: "It changes something.",
  irreversible: "It cannot be taken back, or is seen outside.",
};
const MAX_HEADLINE_LENGTH = 140;
const TONES = { approved: "succeeded", answered: "succeeded", denied: "failed", expired: "failed" };
const MAX_SENT = 2000;
const DIALOG_POLL_MS = 1000;

export const keyOf = (question) => `${question.run_id} ${question.id}`;
const pathOf = (run, id, area) => `${runPath(run, area)}/questions/${encodeURIComponent(id)}`;

/** Gives `{question, closed}` and more, which is what a card shows. */
export const loadQuestion = (run, id) => get(pathOf(run, id, "page"));

// The responses sent from this page. With no router running, a response is stored and its question stays open.
const sent = new BoundedMap(MAX_SENT);

export const isSent = (question) => sent.has(keyOf(question));

export const markSent = (question, told) => sent.set(keyOf(question), told);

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

function fateOf({ how, by, args = {} }) {
  if (how === "void") return by ? "refused" : "withdrawn";
  return Object.keys(args).length ? "corrected" : how;
}

const toneOf = ({ closed, asked_again: again }) => (again ? "waiting" : (TONES[closed.how] ?? "plain"));

export const closedTag = (state) =>
  tag(state.asked_again ? "asked again" : fateOf(state.closed), toneOf(state));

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
export function card(state, { onward, done }) {
  const { question, closed } = state;
  const key = keyOf(question);
  const say = async (verb, body, told) => {
    const address = location.hash;
    try {
      await post(`${pathOf(question.run_id, question.id)}/${verb}`, { ...body, by: signer() });
      markSent(question, told);
      // A card that stays on screen says so itself.
      if (done || address !== location.hash) toast(`${told} ${question.id} of run ${question.run_id}.`);
      done?.();
    } finally {
      refresh();
    }
  };
  const roles = question.kind === "approval" ? ["approver"] : ["client", "approver"];
  const makeForm = () => responseForm(question, say, () => loadQuestion(question.run_id, question.id));
  const ending = closed ? closing(state) : sent.has(key) && pending(sent.get(key));
  return h(
    "div.question",
    { key },
    kept("details", () => details(question)),
    // If someone else closes it, the field keeps its focus, or further typing would trigger shortcuts.
    may(...roles)
      ? h(
          "fieldset.settle",
          { class: ending && "closed", disabled: sent.has(key) },
          signature(),
          kept("form", makeForm),
        )
      : !ending && waitsFor(question, roles),
    h("div", { role: "status" }, ending),
    ending && onward,
  );
}

export const signature = () =>
  h(
    "p.signature.soft",
    "You sign as ",
    h("strong", me.name ?? signer() ?? "console"),
    ".",
    !me.name && " To change it, press that name in the top bar.",
  );

const waitsFor = (question, roles) =>
  h(
    "p.soft",
    question.kind === "approval" ? "It waits for an approver." : "It waits for an answer.",
    !consoleMay(...roles) &&
      ` Nobody can respond here: this console's NATS user lacks the role ${roles.join(" or ")}.`,
  );

function closing(state) {
  const { question, closed, asked_again: again } = state;
  const { by, value, reason, args = {} } = closed;
  const [heading, more] = {
    approved: [`Approved by ${by}`, reason],
    corrected: [`${again ? "Corrected" : "Corrected and approved"} by ${by}`, reason],
    denied: [`Denied by ${by}`, reason],
    answered: [`Answered by ${by}`, code(value ?? null)],
    expired: ["Expired", "Nobody approved it in time, so it is refused."],
    refused: [`The approval by ${by} did not count`, reason],
    withdrawn: [
      "Withdrawn",
      "The run no longer asks this: it has stopped, changed its plan or found out by itself.",
    ],
  }[fateOf(closed)];
  const successor = { run: question.run_id, question: again };
  const href = here().view === "inbox" ? changed(successor) : link("inbox", successor);
  return h(
    "div.closing",
    { class: `is-${toneOf(state)}` },
    h("strong", heading),
    more && h("p", more),
    fateOf(closed) === "corrected" && changes(question.args, args),
    again && h("p", h("a", { href }, `It is asked about again, as ${again}`), "."),
  );
}

function earlierNote({ earlier, args }) {
  if (!earlier) return null;
  const { by, refusal, corrected } = earlier;
  return h(
    "div.problem.is-waiting",
    h(
      "strong",
      refusal ? `Asked again: the approval by ${by} did not count` : `Corrected by ${by}, and asked again`,
    ),
    refusal
      ? h("p", refusal)
      : changes(earlier.args, Object.fromEntries(corrected.map((name) => [name, args[name]]))),
  );
}

const pending = (told) =>
  h(
    "div.closing.is-waiting",
    h("strong", `${told} here, and stored`),
    h("p", "The question closes once a router has acted on that."),
  );

export function details(question) {
  const { tenant: _, ...principal } = question.principal;
  return h(
    "div.question",
    earlierNote(question),
    fields(
      ["Tenant", tenantOf(question.principal)],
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
      ["For", Object.keys(principal).length > 0 && code(principal)],
      question.kind === "approval" && ["Approvers", approversOf(question)],
      ["Expires", question.expires_at && dated(question.expires_at)],
    ),
    subject(question),
  );
}

const approversOf = ({ approvers, requester }) =>
  (approvers || requester) &&
  `${approvers ? approvers.join(", ") || "nobody" : "anyone"}${requester ? `, but not ${requester}, who started the run` : ""}`;

export const asked = (question, label) => h("span.soft", label, time(question.asked_at));

/** The dialog stays on this question, whatever the run does meanwhile. */
export function review(question) {
  const place = h("div");
  const element = dialog(headline(question), () => place, { keepsEdits: true });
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
