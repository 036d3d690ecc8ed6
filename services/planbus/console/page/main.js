// Loads and draws the view that the address names, and again whenever it may have changed.
//
// A view exports `load(route)`, `draw(data, route)` and `title(data)`. It may export `concerns(changed, route)`,
// `pause(data)` for how soon to poll again, and `drawn(route)`.

import { get, identify, stored } from "./api.js";
import { toast } from "./dialog.js";
import { h, show, visible } from "./dom.js";
import { applyTheme, drawFrame, drawSignIn } from "./frame.js";
import { onKey } from "./keys.js";
import { Refresher, listen } from "./live.js";
import { empty } from "./parts.js";
import { settlePlace } from "./place.js";
import { here, isStale, link, markDrawn, subjectOf } from "./route.js";
import * as agents from "./views/agents.js";
import * as inbox from "./views/inbox.js";
import * as run from "./views/run.js";
import * as runs from "./views/runs.js";
import * as world from "./views/world.js";
import { number } from "./format.js";

const VIEWS = new Map(Object.entries({ runs, run, inbox, world, agents }));
const PASSING = ["offline", "unavailable"];
const main = document.querySelector("main");
const state = { view: "", title: "", deployment: null, waiting: "", trouble: "", signedIn: true };
const viewOf = (route) => VIEWS.get(route.view) ?? runs;

function redrawFrame(changes) {
  Object.assign(state, changes);
  if (!state.signedIn) return;
  drawFrame(state);
  document.title = visible(`${state.waiting && `(${state.waiting}) `}${state.title.slice(0, 80)} · planbus`);
}

function signOut() {
  state.signedIn = false;
  main.classList.remove("stale");
  drawSignIn(async () => {
    await get("page/deployment").catch((error) => {
      throw error.code === "unauthorized" ? new Error("That token is wrong, revoked or expired.") : error;
    });
    begin();
  });
  return null;
}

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
    [drawing, title] = [view.draw(data, route), view.title(data)];
  } catch (error) {
    if (overtaken()) return 0;
    if (error.code === "unauthorized") return signOut();
    if (!error.code) console.error(error);
    // During an outage, the last data is more useful than an error.
    if (PASSING.includes(error.code) && !isStale()) return 2000;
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
    redrawFrame(
      deployment.connected
        ? { deployment, waiting, trouble: "" }
        : { trouble: "The console has lost its connection to NATS." },
    );
  } catch (error) {
    if (error.code === "unauthorized") return signOut();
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
  // The token leaves the address at once, so that it is in no bookmark and no shared link.
  const [, token] = location.hash.match(/^#token=(.+)/) ?? [];
  if (token) {
    stored.set("token", token);
    history.replaceState(null, "", link("runs"));
  }
  if (!stored.get("token")) return signOut();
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
  if (state.signedIn && !location.hash.startsWith("#token=")) content.now();
  else begin();
});
addEventListener("planbus:refresh", () => (content.now(), frame.now()));
addEventListener("visibilitychange", () => state.signedIn && begin());
addEventListener("keydown", onKey);
addEventListener("unhandledrejection", ({ reason }) => reason?.code && toast(reason.message));
applyTheme();
if (JSON.rawJSON && Map.groupBy) begin();
else
  show(
    main,
    empty("This browser is too old", "It would round long numbers in what you approve. Use a newer one."),
  );
