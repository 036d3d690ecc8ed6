// One thread: its messages, the reply as it is written, its questions in place, and a box to write in.

import { get, post, threadPath, unlessMissing } from "../api.js";
import { BoundedMap } from "../bounded.js";
import { form } from "../dialog.js";
import { h, kept, show } from "../dom.js";
import { counted } from "../format.js";
import { copier, status } from "../parts.js";
import { card, headline, keyOf, loadQuestion } from "../question.js";
import { changed, link, refresh } from "../route.js";
import { messageSender } from "./messages.js";
import { Reply } from "./reply.js";

const MAX_CARDS = 20;
const MAX_DRAFTS = 20;
const NEAR_END_PX = 40;

// Of the thread on screen. `cards` are the questions that it has shown, which stay once they are closed.
// `wrote` is whether the reader has sent a message since the last of those came.
const fresh = () => ({ thread: null, reply: null, cards: new Map(), following: true, wrote: false });
let state = fresh();

export const title = ({ thread }) => thread.id;
export const concerns = ({ runs, more }) => more || runs.some((id) => id.startsWith(`${state.thread?.id}~`));
export const pause = ({ thread }) => (thread.live ? 2000 : 5000);

export const drawn = () => toEnd();

export function left() {
  state.reply?.stop();
  resized.disconnect();
  state = fresh();
}

export async function load({ id, before }) {
  const known = [...state.cards.values()];
  const thread = await get(threadPath(id ?? " ", "page"), { before });
  const open = new Set(thread.questions.map(keyOf));
  const gone =
    thread.id === state.thread?.id ? known.filter((it) => !it.closed && !open.has(keyOf(it.question))) : [];
  const closings = gone.map(({ question }) =>
    loadQuestion(question.run_id, question.id).catch(unlessMissing),
  );
  return {
    thread,
    settled: new Map((await Promise.all(closings)).map((it, index) => [keyOf(gone[index].question), it])),
  };
}

/** A planner's question that takes any text is in the transcript already, and the box answers it. */
const needsCard = (question, thread) =>
  thread.cannot_send ||
  question.kind !== "clarification" ||
  question.step ||
  question.child ||
  question.args ||
  question.schema;

function placeCards(thread, settled) {
  const { cards } = state;
  for (const [key, found] of settled) {
    if (found.missing) cards.delete(key);
    else if (cards.has(key)) Object.assign(cards.get(key), found);
  }
  const after = thread.messages.at(-1)?.position ?? 0;
  for (const question of thread.questions) {
    if (cards.has(keyOf(question)) || !needsCard(question, thread)) continue;
    // Scrolling could put its Approve where the reader was about to press that of another.
    if (cards.size && !state.wrote) state.following = false;
    cards.set(keyOf(question), { question, after });
    state.wrote = false;
  }
  for (const [key, { closed }] of cards) if (closed && cards.size > MAX_CARDS) cards.delete(key);
}

function followReply(thread) {
  // A browser allows six connections to a server, for all its tabs.
  const run = document.hidden ? undefined : thread.live?.run_id;
  if (state.reply?.run === run) return;
  state.reply?.stop();
  state.reply = run && new Reply(run, drawReplySoon);
}

export function draw({ thread, settled }, route) {
  state.thread = thread;
  placeCards(thread, settled);
  followReply(thread);
  // Once the caller has put this drawing on the page.
  queueMicrotask(drawReply);
  const unlisted = thread.open_questions - thread.questions.length;
  return [
    heading(thread),
    h(
      "div.conversation.card",
      { key: route.before ?? "", tabindex: 0, role: "log", "aria-label": "Messages", onscroll },
      thread.earlier &&
        h("a.aside", { key: "earlier", href: changed({ before: thread.earlier }) }, "Earlier messages"),
      transcript(thread, route),
      unlisted > 0 &&
        h(
          "a.aside",
          { key: "rest", href: link("inbox") },
          `${counted(unlisted, "more question")} in the inbox`,
        ),
      kept("reply", () => h("div", { id: "reply" })),
      route.before
        ? h("a.aside", { key: "latest", href: changed({ before: "" }) }, "Latest messages")
        : kept("jump", () => h("button.jump", { hidden: true, onclick: toEnd }, "Go to the end ↓")),
    ),
    thread.cannot_send ? h("p.soft", thread.cannot_send) : kept("box", () => box(thread)),
  ];
}

const heading = (thread) =>
  h(
    "header.toolbar",
    h("h1.id", thread.id),
    copier("the thread's id", () => thread.id),
    h("span.soft", `with ${thread.app}`, thread.user && `, for ${thread.user}`),
    thread.live &&
      h(
        "a",
        { href: link("run", { id: thread.live.run_id }), title: "The live run" },
        status(thread.live.status),
      ),
  );

function transcript({ messages }, route) {
  const cards = route.before ? [] : [...state.cards.values()];
  const first = messages[0]?.position ?? 0;
  const at = (position) => cards.filter(({ after }) => Math.max(after, first) === position).map(questionCard);
  const last = messages.at(-1)?.position ?? 0;
  return [
    messages.map((each) => [message(each), at(each.position)]),
    cards.filter(({ after }) => !messages.length || after > last).map(questionCard),
  ];
}

const message = ({ position, role, content, run_id: run }) =>
  h(
    "div.message",
    { key: position, class: `from-${role}` },
    h("p.prose", h("span.unseen", role === "user" ? "User: " : "Reply: "), h("span.words", content)),
    run
      ? h("a", { href: link("run", { id: run }), title: run }, `Run ${run.slice(-16, -10)}`)
      : h("small", "No run has taken it yet"),
  );

const questionCard = (each) =>
  h("article.asked", { key: keyOf(each.question) }, h("h2", headline(each.question)), card(each, {}));

const log = () => document.querySelector(".conversation");
const isAtEnd = (pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PX;

let scrolledTo = 0;

// Growth moves the end away too, so only scrolling up stops the following.
function onscroll({ currentTarget: pane }) {
  if (isAtEnd(pane)) state.following = true;
  else if (pane.scrollTop < scrolledTo) state.following = false;
  scrolledTo = pane.scrollTop;
  offerJump(pane);
}

function offerJump(pane) {
  const jump = pane.querySelector(".jump");
  if (jump) jump.hidden = isAtEnd(pane);
}

function toEnd() {
  const pane = log();
  state.following = true;
  if (pane) pane.scrollTop = pane.scrollHeight;
}

// A notice, a longer message or a phone's keyboard makes the pane shorter.
const resized = new ResizeObserver(() => drawReplySoon());
let frame = 0;

function drawReplySoon() {
  frame ||= requestAnimationFrame(() => ((frame = 0), drawReply()));
}

function drawReply() {
  const [{ thread, reply }, pane] = [state, log()];
  if (!thread || !pane) return;
  if (state.pane !== pane) resized.observe((state.pane = pane));
  // What the planner says while its plan goes on is in the transcript too.
  const said = thread.messages.findLast((each) => each.role === "assistant" && each.run_id === reply?.run);
  const text = reply && reply.text !== said?.content && reply.text;
  const working = ["planning", "running"].includes(thread.live?.status) && "Working…";
  const note = reply && (reply.broken ? "The connection broke. Trying again." : reply.progress || working);
  show(
    pane.querySelector("#reply"),
    (text || note) &&
      h(
        "div.message.from-assistant.unfinished",
        { "aria-busy": "true" },
        text && h("p.prose", h("span.words", text)),
        note && h("small", note),
      ),
  );
  // With two questions open, any movement could put one's buttons in the place of the other's.
  if (thread.questions.length > 1) state.following = false;
  if (state.following) toEnd();
  offerJump(pane);
}

// By thread, so that a look at a run loses neither the text nor the id that it was last sent with.
const drafts = new BoundedMap(MAX_DRAFTS);

function draftOf(id) {
  const draft = drafts.get(id) ?? {
    text: "",
    send: messageSender((body) => post(`${threadPath(id, "page")}/messages`, body)),
  };
  drafts.delete(id);
  drafts.set(id, draft);
  return draft;
}

function box({ id, user }) {
  const draft = draftOf(id);
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.ctrlKey || event.metaKey)
      return;
    event.preventDefault();
    if (!event.repeat) element.requestSubmit();
  };
  const field = h("textarea", {
    rows: 2,
    required: true,
    "aria-label": "Message",
    placeholder: user ? `Write as ${user}` : "Write a message",
    title: "Enter sends. Shift Enter starts a new line.",
    enterkeyhint: "send",
    oninput: () => (draft.text = field.value),
    onkeydown,
  });
  field.value = draft.text;
  // The box on screen, which is a new one after a look elsewhere.
  draft.field = field;
  const send = async () => {
    const text = field.value;
    state.wrote = true;
    try {
      await draft.send(text);
    } finally {
      refresh();
    }
    // What was typed meanwhile stays.
    if (draft.text.startsWith(text)) draft.field.value = draft.text = draft.text.slice(text.length);
    if (state.thread?.id === id) toEnd();
  };
  const element = form(`Sending to thread ${id}`, send, field, h("button.primary", "Send"));
  element.classList.add("composer");
  return element;
}
