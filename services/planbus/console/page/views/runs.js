// The list of runs.

import { get } from "../api.js";
import { h } from "../dom.js";
import { choices, empty, filter, row, status, table, tag, time } from "../parts.js";
import { changed, link } from "../route.js";
import { duration, ended, now } from "../format.js";

const STATUSES = ["planning", "running", "waiting", "succeeded", "failed", "cancelled"];

export const title = () => "Runs";
export const concerns = ({ runs, more }) => more || runs.length > 0;
export const pause = ({ runs }) => runs.some((run) => !ended(run.status)) && 3000;

// The address holds the cursor of each page on the way here, so that there is a way back.
const trail = (route) => route.pages?.split(".") ?? [];

export const load = (route) =>
  get("v1/runs", { status: route.status, app: route.app, text: route.text, cursor: trail(route).at(-1) });

export function draw({ runs, next }, route) {
  const first = { pages: "" };
  const options = [["", "All"], ...STATUSES.map((name) => [name, name[0].toUpperCase() + name.slice(1)])];
  const turn = (text, pages) => h("a.button", { key: text, href: changed({ pages: pages.join(".") }) }, text);
  return [
    h(
      "div.toolbar",
      h("h1", "Runs"),
      choices("Status", "status", route.status, options, first),
      route.app &&
        h(
          "a.button",
          { href: changed({ app: "", ...first }), title: "Show every app" },
          `App ${route.app} ✕`,
        ),
      filter(route, "text", "Filter by goal, id or app", first),
    ),
    h(
      "div.card",
      runs.length
        ? table("runs", ["Status", "Goal", "App", "Run", ">Started", ">Took"], runs.map(line))
        : nothing(route, next),
    ),
    h(
      "div.pager",
      route.pages && turn("Newer", trail(route).slice(0, -1)),
      next !== null && turn("Older", [...trail(route), next]),
    ),
  ];
}

function nothing(route, next) {
  if (next !== null)
    return empty("Nothing matches among these runs", "Older ones have yet to be looked through.");
  if (route.status || route.text || route.app || route.pages) {
    return empty("No run matches", h("a", { href: link("runs") }, "Show all runs"));
  }
  return empty(
    "There are no runs yet",
    "Press ",
    h("kbd", "n"),
    " to start one, or use ",
    h("code", "planbus run"),
    ".",
  );
}

function line(run) {
  const until = ended(run.status) ? run.updated_at : now();
  const goal = h(
    "a",
    { href: link("run", { id: run.run_id }), "data-row": true, class: !run.goal && "soft" },
    run.goal?.slice(0, 300) || "A plan with no goal",
  );
  return row(
    run.run_id,
    false,
    h("td", status(run.status)),
    h("td", run.parent && [tag("child"), " "], goal),
    h("td", h("a.soft", { href: changed({ app: run.app, pages: "" }), tabindex: -1 }, run.app)),
    h("td.id.soft", { title: run.run_id }, run.run_id),
    h("td.number.soft", run.started_at ? time(run.started_at) : "not yet"),
    h("td.number", run.started_at && duration(until - run.started_at)),
  );
}
