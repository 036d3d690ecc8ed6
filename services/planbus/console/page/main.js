// Loads and draws the view that the address names, and again whenever it may have changed.
//
// A view exports `load(route)`, `draw(data, route)` and `title(data)`. It may export `concerns(changed, route)`,
// `pause(data)` for how soon to poll again, `drawn(route)` for a new address, and `left()` for when something
// else takes its place.

import { get, identify, isPassing } from "./api.js";
import { toast } from "./dialog.js";
import { h, show, visible } from "./dom.js";
import { applyTheme, drawFrame } from "./frame.js";
import { onKey } from "./keys.js";
import { Refresher, listen } from "./live.js";
import { empty } from "./parts.js";
import { settlePlace } from "./place.js";
import { here, isStale, link, markDrawn, subjectOf } from "./route.js";
import { endSession, signIn, signOut } from "./session.js";
import * as agents from "./views/agents.js";
import * as inbox from "./views/inbox.js";
import * as policy from "./views/policy.js";
import * as run from "./views/run.js";
import * as runs from "./views/runs.js";
import * as thread from "./views/thread.js";
import * as threads from "./views/threads.js";
import * as triggers from "./views/triggers.js";
import * as usage from "./views/usage.js";
import * as world from "./views/world.js";
import { number } from "./format.js";

const VIEWS = new Map(
  Object.entries({ runs, run, inbox, threads, thread, world, usage, triggers, policy, agents }),
);
const main = document.querySelector("main");
const state = { view: "", title: "", deployment: null, waiting: "", trouble: "", signedIn: false };
const viewOf = (route) => VIEWS.get(route.view) ?? runs;

function redrawFrame(changes) {
  Object.assign(state, changes);
  drawFrame(state, signOut);
  document.title = visible(`${state.waiting && `(${state.waiting}) `}${state.title.slice(0, 80)} · planbus`);
}

function refused() {
  if (state.signedIn) endSession();
  state.signedIn = false;
  return null;
}

let shown = { view: null, subject: "" };

const content = new Refresher(async (current) => {
  const [route, address] = [here(), location.hash];
  const view = viewOf(route);
  const subject = subjectOf(route);
  // The event that supersedes this refresh fires a moment after the address has changed.
  const overtaken = () => !current() || address !== location.hash;
  let data, drawing, title;
  try {
    await identify();
    data = await view.load(route);
    if (overtaken()) return 0;
    if (subject !== shown.subject) shown.view?.left?.();
    shown = { view, subject };
    [drawing, title] = [view.draw(data, route), view.title(data)];
  } catch (error) {
    if (overtaken()) return 0;
    if (error.code === "unauthorized") return refused();
    if (!error.code) console.error(error);
    // During an outage, the last data is more useful than an error, and a filter keeps what was typed.
    if (isPassing(error) && (!isStale() || subject === shown.subject)) return 2000;
    shown.view?.left?.();
    [data, title] = [null, "Error"];
    drawing = empty(
      "This cannot be shown",
      error.message,
      " ",
      h("a", { href: link("runs") }, "Back to the runs"),
    );
  }
  const before = markDrawn();
  main.classList.remove("stale");
  const hadFocus = main.contains(document.activeElement);
  show(main, h("div.view", { key: subject, class: `of-${route.view}` }, drawing));
  redrawFrame({ view: route.view, title });
  settlePlace(subject !== before.subject);
  const astray =
    subject !== before.subject || (hadFocus && !document.activeElement.matches("main, main :not(:disabled)"));
  if (astray && !document.querySelector("dialog[open]")) main.focus({ preventScroll: true });
  if (data && address !== before.address) view.drawn?.(route);
  return (data && view.pause?.(data)) || 10_000;
});

const frame = new Refresher(async () => {
  try {
    await identify();
    const deployment = await get("page/deployment");
    const waiting = deployment.questions ? number(deployment.questions) : "";
    if (state.trouble && deployment.connected) content.now();
    redrawFrame(
      deployment.connected
        ? { deployment, waiting, trouble: "" }
        : { trouble: "The console has lost its connection to NATS." },
    );
  } catch (error) {
    if (error.code === "unauthorized") return refused();
    redrawFrame({ trouble: error.message });
  }
  return state.trouble ? 2000 : 5000;
});

function onChange(changed) {
  const route = here();
  if (changed.questions) frame.wake();
  if (viewOf(route).concerns?.(changed, route)) content.wake();
}

function begin() {
  state.signedIn = true;
  content.now();
  frame.now();
  listen(onChange, () => frame.wake());
}

/** A view's buttons and forms stop working as soon as the address names something else. */
function blockIfStale(event) {
  if (!state.signedIn || !isStale() || !event.target.closest("button, form")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["click", "submit"]) main.addEventListener(type, blockIfStale, { capture: true });
addEventListener("hashchange", () => {
  main.classList.toggle("stale", state.signedIn && isStale());
  for (const open of document.querySelectorAll("dialog")) open.close();
  if (location.hash.startsWith("#token=")) signIn(begin);
  else if (state.signedIn) content.now();
});
addEventListener("planbus:refresh", () => (content.now(), frame.now()));
addEventListener("visibilitychange", () => state.signedIn && begin());
addEventListener("keydown", onKey);
addEventListener("unhandledrejection", ({ reason }) => reason?.code && toast(reason.message));
applyTheme();
if (JSON.rawJSON && Map.groupBy) signIn(begin);
else
  show(
    main,
    empty("This browser is too old", "It would round long numbers in what you approve. Use a newer one."),
  );
