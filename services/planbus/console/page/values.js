// Users' values, exactly as they are.

import { h } from "./dom.js";
import { exactJson, isObject } from "./json.js";
import { copier } from "./parts.js";
import { number } from "./format.js";

const TOKEN = /("(?:[^"\\]|\\.)*")(:)?|(-?\d[\d.e+-]*|true|false|null)|[^"\d\-tfn]+/g;
const MAX_COLOURED = 20_000;

// A line is broken after each \n, which stays visible, so the text is readable and still exact.
const broken = (string) => string.replace(/\\./g, (pair) => (pair === "\\n" ? "\\n\n" : pair));

export function code(value) {
  const text = exactJson(value);
  if (text.length > MAX_COLOURED) return h("code.json", text);
  const pieces = [...text.matchAll(TOKEN)].map(([all, string, colon, word]) =>
    string
      ? [h(colon ? "bdi.name" : "bdi.string", broken(string)), colon]
      : word
        ? h("span.word", word)
        : all,
  );
  return h("code.json", pieces);
}

const nameOf = (name) => (/^[\w.-]+$/.test(name) ? name : exactJson(name));

/** Arguments by name, at full length, so that no part of an approved call is hidden by scrolling. */
export function named(values) {
  const rows = Object.entries(values ?? {}).map(([name, value]) => [
    h("dt", nameOf(name)),
    h("dd", code(value)),
  ]);
  return rows.length ? h("dl.named", rows) : h("p.soft", "None.");
}

/** Text that is blank, or would read as another value, such as "42" or "null", keeps its quotes. */
function isProse(value) {
  if (typeof value !== "string" || value.trim() === "") return false;
  try {
    JSON.parse(value);
    return false;
  } catch {
    return true;
  }
}

export function block(value) {
  const isText = isProse(value);
  const text = () => (isText ? value : JSON.stringify(value, null, 2));
  return h(
    "div.block",
    copier("the value", text),
    h("pre", { class: isText && "prose" }, isText ? value : code(value)),
  );
}

/** A value that the server may have cut. `whole` fetches all of it. */
export function shown({ value, cut, size }, whole) {
  if (!cut) return block(value);
  const onclick = async () => {
    const href = URL.createObjectURL(
      new Blob([JSON.stringify((await whole()).value)], { type: "application/json" }),
    );
    h("a", { href, download: "value.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return [
    h("div.block", h("pre", h("code.json", `${value}…`))),
    h("p.soft", `The start of ${number(size)} characters. `, h("button.link", { onclick }, "Download all")),
  ];
}

export const shownByName = (given, whole) =>
  !given.cut && isObject(given.value) && given.size < 2000 ? named(given.value) : shown(given, whole);
