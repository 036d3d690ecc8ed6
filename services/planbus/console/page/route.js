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

/** For typing and arrow keys, which should not fill the history. */
export const amend = (fields) => location.replace(changed(fields));

export const go = (view, query) => location.assign(link(view, query));

export const refresh = () => dispatchEvent(new Event("planbus:refresh"));
