// Which runs the list shows. Every filter is in the address.

import { me } from "../api.js";
import { h } from "../dom.js";
import { choices, filter } from "../parts.js";
import { changed } from "../route.js";
import { dateOf, inUtc, timeField } from "../times.js";

const STATUSES = ["planning", "running", "waiting", "succeeded", "failed", "cancelled"];
const AGES = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
];
const FIRST_PAGE = { pages: "" };

/** The filters that are set, as the API takes them. */
export function filtersOf({ status, app, tenant, text, since, until }) {
  const all = {
    status,
    app,
    principal: tenant?.trim() && { tenant: tenant.trim() },
    text: text?.trim(),
    since: inUtc(since),
    until: inUtc(until),
  };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
}

/** The server times failed and cancelled runs by their end, and all others by their start. */
const timedBy = (status) => ({ failed: "Failed", cancelled: "Cancelled" })[status] ?? "Started";

/** The filters in words, as pairs for `fields`. `status` is the one that the runs will have. */
export function described(route, status = route.status) {
  const { app, principal, text, since, until } = filtersOf(route);
  const when = (given) =>
    given && (dateOf(given)?.toLocaleString() ?? given.replace(/^\d.*[smhdw]$/, "$& ago"));
  return [
    ["Status", status],
    ["App", app],
    ["Tenant", principal?.tenant],
    ["Words", text],
    [`${timedBy(status)} since`, when(since)],
    [`${timedBy(status)} before`, when(until)],
  ];
}

export const narrowedTo = (fields) => changed({ ...fields, ...FIRST_PAGE });

export function statusAndText(route) {
  const options = [["", "All"], ...STATUSES.map((name) => [name, name[0].toUpperCase() + name.slice(1)])];
  return [
    choices("Status", "status", route.status, options, FIRST_PAGE),
    filter(route, "text", "Filter by goal, input, id or app", FIRST_PAGE),
  ];
}

export function timeAndOwner(route) {
  const removable = (name, text) =>
    h("a.button", { key: name, href: narrowedTo({ [name]: "" }), title: "Remove this filter" }, `${text} ✕`);
  const isAge = AGES.some(([age]) => age === (route.since ?? ""));
  return [
    choices("Time", "since", !route.since && route.until ? "other" : route.since, AGES, {
      ...FIRST_PAGE,
      until: "",
    }),
    h(
      "div.span",
      timeField(route, "since", `${timedBy(route.status)} since`, FIRST_PAGE),
      timeField(route, "until", "until", FIRST_PAGE),
    ),
    !isAge && !dateOf(route.since) && removable("since", `Since ${route.since}`),
    route.until && !dateOf(route.until) && removable("until", `Until ${route.until}`),
    route.app && removable("app", `App ${route.app}`),
    (!me.tenant || route.tenant) && filter(route, "tenant", "Tenant", FIRST_PAGE),
  ];
}
