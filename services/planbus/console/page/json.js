// JSON that keeps every digit: an approver must see exactly the id that a tool will get.

import { escaped } from "./dom.js";

export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source)
      ? JSON.rawJSON(source)
      : value,
  );
}

export const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON(value);

const UNPRINTABLE = /[^\n \P{Z}]|[^\n\P{C}]|\p{Default_Ignorable_Code_Point}/gu;
const INLINE = 60;

/** The complete value as JSON, with invisible and unprintable characters escaped. */
export function exactJson(value) {
  const line = JSON.stringify(value, null, 1)
    .replace(/([[{])\n */g, "$1")
    .replace(/\n *(?=[\]}])/g, "")
    .replace(/\n */g, " ");
  return (line.length > INLINE ? JSON.stringify(value, null, 2) : line).replace(UNPRINTABLE, escaped);
}

export const isSame = (one, other) =>
  one !== undefined && other !== undefined && JSON.stringify(one) === JSON.stringify(other);

/** What the server shows in place of a secret. */
export const STARS = "***";

export function brief(value, limit = 120) {
  const text = JSON.stringify(value);
  return text.length > limit ? `${text.slice(0, limit - 1)}…` : text;
}

/** What a person typed, or undefined for nothing. `what` names the field in the error. */
export function typed(text, what) {
  try {
    return text.trim() ? parse(text) : undefined;
  } catch (error) {
    throw new Error(`${what} is not valid JSON. ${error.message}`);
  }
}
