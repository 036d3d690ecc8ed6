// All that a view shows follows from the address, so any state of the page can be linked to.

import { queryOf } from "./api.js";

export function here() {
  const [, view, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [null, "runs", ""];
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

/** Every link of the page is made here, so none can lead out of it. */
export const link = (view, query = {}) => `#/${view}${queryOf(query)}`;

export function changed(fields) {
  const { view, ...query } = here();
  return link(view, { ...query, ...fields });
}

// The address changes at once, and the view when its data comes. Between the two, the old one is on screen.
let drawn = { address: "", subject: "" };

export const subjectOf = (route) => `${route.view} ${route.id}`;

/** Records that the screen now matches the address. Returns what it showed before. */
export function markDrawn() {
  const before = drawn;
  drawn = { address: location.hash, subject: subjectOf(here()) };
  return before;
}

export const isStale = () => location.hash !== drawn.address;

/** For typing and arrow keys, which should not fill the history. A view that was left cannot use it. */
export const replace = (href) => subjectOf(here()) === drawn.subject && location.replace(href);

let amended;

export const amend = (fields) => replace((amended = changed(fields)));

/** Whether the address is the one that `amend` made last, and not an entry that the history returned to. */
export const isAmended = () => location.hash === amended && !history.state?.drawn;

export const go = (view, query) => location.assign(link(view, query));

export const refresh = () => dispatchEvent(new Event("planbus:refresh"));
