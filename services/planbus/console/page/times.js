// Times in the address, and the fields that set them.

import { h } from "./dom.js";
import { amend } from "./route.js";

/** A time with no zone is the reader's, and not the server's. Anything else, such as "12h", gives null. */
export function dateOf(text = "") {
  if (!/^\d{4}-\d\d-\d\d/.test(text)) return null;
  const date = new Date(text.length === 10 ? `${text}T00:00` : text);
  return isNaN(date) ? null : date;
}

/** A time or an age, as the API takes it. */
export const inUtc = (text) => dateOf(text)?.toISOString() ?? text;

/** The field has the reader's time, and the address has UTC, so that a link means the same to everyone. */
export function timeField(route, name, label, stale) {
  const date = dateOf(route[name]);
  const value = date ? new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
  const onchange = ({ target }) => {
    // A year is typed digit by digit.
    if (!target.validity.valid) return;
    const utc = target.value && `${new Date(target.value).toISOString().slice(0, 16)}Z`;
    amend({ ...stale, [name]: utc });
  };
  const range = { min: "2002-01-01T00:00", max: "4999-12-31T23:59" };
  return h(
    "label.moment",
    { key: name },
    h("span.soft", label),
    h("input.filter", { type: "datetime-local", value, ...range, autocomplete: "off", onchange }),
  );
}
