// The list of runs.

import { get, isConfined, may, me } from "../api.js";
import { h } from "../dom.js";
import { empty, row, status, table, tag, time, unlessRefused } from "../parts.js";
import { openedRow } from "../place.js";
import { changed, link } from "../route.js";
import { duration, ended, now, tenantOf } from "../format.js";
import { bulkButtons } from "./bulk.js";
import { filtersOf, narrowedTo, statusAndText, timeAndOwner } from "./filters.js";

const HEADS = ["Status", "Goal", "App", "Tenant", "Run", ">Started", ">Took"];

export const title = () => "Runs";
export const concerns = ({ runs, more }) => more || runs.length > 0;
export const pause = ({ runs }) => runs?.some((run) => !ended(run.status)) && 3000;

// The address holds the cursor of each page on the way here, so that there is a way back.
const trail = (route) => (route.pages ? route.pages.split(".") : []);

export function load(route) {
  const { principal, ...filters } = filtersOf(route);
  const query = { ...filters, principal: JSON.stringify(principal), cursor: trail(route).at(-1) };
  return get("v1/runs", query).catch(unlessRefused);
}

export function draw(list, route) {
  const { runs = [], next = null } = list;
  const turn = (text, pages) => h("a.button", { key: text, href: changed({ pages: pages.join(".") }) }, text);
  const hasTenants = !me.tenant && runs.some((run) => tenantOf(run.principal));
  const heads = HEADS.filter((head) => hasTenants || head !== "Tenant");
  const opened = openedRow();
  const lines = runs.map((run) => line(run, hasTenants, opened));
  return [
    h("div.toolbar", { key: "what" }, h("h1", "Runs"), statusAndText(route)),
    h("div.toolbar.narrowing", { key: "when" }, timeAndOwner(route)),
    bulkButtons(route, runs),
    h(
      "div.card",
      runs.length ? table(hasTenants ? "runs tenanted" : "runs", heads, lines) : nothing(list, route),
    ),
    h(
      "div.pager",
      route.pages && turn("Newer", trail(route).slice(0, -1)),
      next !== null && turn("Older", [...trail(route), next]),
    ),
  ];
}

function nothing({ refused, next }, route) {
  const all = h("a", { href: link("runs") }, "Show all runs");
  if (refused) return empty("These runs cannot be listed", refused, " ", all);
  if (next !== null)
    return empty("Nothing matches among these runs", "Older ones have yet to be looked through.");
  const isFiltered = Object.keys(filtersOf(route)).length > 0;
  if (route.pages) return empty(isFiltered ? "No older run matches" : "There are no older runs", all);
  if (isFiltered) return empty("No run matches", all);
  return empty(
    isConfined() ? "There are no runs that you may see" : "There are no runs yet",
    may("client") && ["Press ", h("kbd", "n"), " to start one, or use ", h("code", "planbus run"), "."],
  );
}

/** What started the run, if that was not a plain submission. */
function origin(run) {
  const named = (kind, name) => h("span.origin", tag(kind), " ", h("span.id", name));
  if (run.retry_of) return named("retry of", run.retry_of);
  if (run.forked_from) return named("fork of", run.forked_from);
  if (run.parent) return named("child of", run.parent);
  if (run.thread)
    return named("thread", h("a", { href: link("thread", { id: run.thread }), tabindex: -1 }, run.thread));
  return run.trigger && named("trigger", run.trigger);
}

function line(run, hasTenants, opened) {
  const until = ended(run.status) ? run.updated_at : now();
  const [href, tenant] = [link("run", { id: run.run_id }), tenantOf(run.principal)];
  const goal = h(
    "a",
    { href, "data-row": true, "aria-current": href === opened && "true", class: !run.goal && "soft" },
    run.goal?.slice(0, 300) || "A plan with no goal",
  );
  const only = (name, value) =>
    h(
      `td.${name}`,
      { title: value },
      value && h("a.soft", { href: narrowedTo({ [name]: value }), tabindex: -1 }, value),
    );
  return row(
    run.run_id,
    href === opened,
    h("td.state", status(run.status)),
    h("td.goal", goal, origin(run), run.excerpt && h("small", "Found in: ", run.excerpt)),
    only("app", run.app),
    hasTenants && only("tenant", tenant),
    h("td.run.id.soft", { title: run.run_id }, run.run_id),
    h("td.started.number.soft", run.started_at ? time(run.started_at) : "not yet"),
    h("td.took.number", run.started_at && duration(until - run.started_at)),
  );
}
