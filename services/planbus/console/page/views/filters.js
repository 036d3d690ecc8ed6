// Which runs the list shows. Every filter is in the address.

import { me } from "../api.js";
import { h } from "../dom.js";
import { choices, filter } from "../parts.js";
import { amend, changed } from "../route.js";

const STATUSES = ["planning", "running", "waiting", "succeeded", "failed", "cancelled"];
const AGES = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
];
const FIRST_PAGE = { pages: "" };

/** A time with no zone is the reader's, and not the server's. Anything else, such as "12h", gives null. */
function dateOf(text = "") {
  if (!/^\d{4}-\d\d-\d\d/.test(text)) return null;
  const date = new Date(text.length === 10 ? `${text}T00:00` : text);
  return isNaN(date) ? null : date;
}

/** The filters that are set, as the API takes them. */
export function filtersOf({ status, app, tenant, text, since, until }) {
  const all = {
    status,
    app,
    principal: tenant?.trim() && { tenant: tenant.trim() },
    text: text?.trim(),
    since: dateOf(since)?.toISOString() ?? since,
    until: dateOf(until)?.toISOString() ?? until,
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
    h("div.span", moment(route, "since", `${timedBy(route.status)} since`), moment(route, "until", "until")),
    !isAge && !dateOf(route.since) && removable("since", `Since ${route.since}`),
    route.until && !dateOf(route.until) && removable("until", `Until ${route.until}`),
    route.app && removable("app", `App ${route.app}`),
    (!me.tenant || route.tenant) && filter(route, "tenant", "Tenant", FIRST_PAGE),
  ];
}

/** The field has the reader's time, and the address has UTC, so that a link means the same to everyone. */
function moment(route, name, label) {
  const date = dateOf(route[name]);
  const value = date ? new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
  const onchange = ({ target }) => {
    // A year is typed digit by digit.
    if (!target.validity.valid) return;
    const utc = target.value && `${new Date(target.value).toISOString().slice(0, 16)}Z`;
    amend({ ...FIRST_PAGE, [name]: utc });
  };
  const range = { min: "2002-01-01T00:00", max: "4999-12-31T23:59" };
  return h(
    "label",
    { key: name },
    h("span.soft", label),
    h("input.filter", { type: "datetime-local", value, ...range, autocomplete: "off", onchange }),
  );
}
