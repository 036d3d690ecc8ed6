// The small pieces that every view is made of.

import { toast } from "./dialog.js";
import { h } from "./dom.js";
import { amend, changed, isAmended, link } from "./route.js";
import { dated, number, relative, spaced } from "./format.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";
// Each status has its own shape, so that no meaning depends on colour alone.
const SHAPES = {
  succeeded: `${RING}M5.3 8.2l1.9 1.9 3.5-3.9`,
  failed: `${RING}M5.9 5.9l4.2 4.2M10.1 5.9l-4.2 4.2`,
  running: "M8 1.75a6.25 6.25 0 1 1-6.25 6.25",
  planning: "M8 1.75l1.7 4.55 4.55 1.7-4.55 1.7L8 14.25 6.3 9.7 1.75 8 6.3 6.3z",
  waiting: `${RING}M6.5 5.8v4.4M9.5 5.8v4.4`,
  delayed: `${RING}M8 4.8V8l2.2 1.4`,
  unknown: "M8 2l6.3 11.3H1.7zM8 6.5v3M8 11.4v.1",
  pending: RING,
  cancelled: `${RING}M3.7 12.3l8.6-8.6`,
  skipped: "M3.5 4l4 4-4 4M8.5 4l4 4-4 4",
  undone: "M5.5 3L2.5 6l3 3M2.5 6h7.2a3.6 3.6 0 0 1 0 7.2H6",
  copy: "M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3",
};

export const icon = (name) =>
  h(
    "svg.icon",
    { viewBox: "0 0 16 16", class: `is-${name}`, "aria-hidden": "true" },
    h("path", { d: SHAPES[name] }),
  );

export const status = (name, text = name) => h("span.status", { class: `is-${name}` }, icon(name), text);

export const tag = (text, tone = "plain") => h("span.tag", { class: `is-${tone}` }, spaced(text));

export const effect = (name) => name && tag(name, name);

export const time = (at) => h("time", { title: dated(at) }, relative(at));

export const moment = (at) => at && [dated(at), h("span.soft", ` (${relative(at)})`)];

export const runLink = (id, step) => h("a.id", { href: link("run", { id, step }) }, id);

export const factLink = (key, run) => h("a.id", { href: link("world", { key, run }) }, key);

export const section = (title, ...body) => h("section.part", { key: title }, h("h3", title), body);

export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));

/** For a list: a filter that the server refuses must stay on screen, to be corrected. */
export function unlessRefused(error) {
  if (!["bad_input", "forbidden"].includes(error.code)) throw error;
  return { refused: error.message };
}

export const problem = (heading, message) => h("div.problem", h("strong", heading), h("p", message));

/** Pairs of a name and a value. A pair with no value is left out. */
export const fields = (...pairs) =>
  h(
    "dl.fields",
    pairs.filter((pair) => pair?.[1]).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

/** A heading that starts with ">" marks a column of numbers. */
export const table = (name, heads, rows) =>
  h(
    "table",
    { class: name },
    h(
      "thead",
      h(
        "tr",
        heads.map((head) => h("th", { class: head[0] === ">" && "number" }, head.replace(">", ""))),
      ),
    ),
    h("tbody", rows),
  );

/** A click anywhere follows the row's own link, which is what the keyboard reaches. */
export function row(key, selected, ...cells) {
  const onclick = (event) => {
    if (!event.target.closest("a, button") && getSelection().isCollapsed) {
      event.currentTarget.querySelector("[data-row]").click();
    }
  };
  return h("tr.leads", { key, onclick, class: selected && "selected" }, cells);
}

export const copier = (what, text) =>
  navigator.clipboard &&
  h(
    "button.bare",
    {
      type: "button",
      title: `Copy ${what}`,
      "aria-label": `Copy ${what}`,
      onclick: () =>
        navigator.clipboard.writeText(text()).then(
          () => toast(`Copied ${what}.`),
          () => toast("The browser refused to copy."),
        ),
    },
    icon("copy"),
  );

/** A whole plan or policy. */
export const documentBlock = (what, text) =>
  h(
    "div.block.tall",
    copier(what, () => text),
    h("pre", h("code", text)),
  );

/** A field bound to one parameter of the address. A change drops the parameters named in `stale`. */
export function filter(route, name, label, stale = {}) {
  const oninput = ({ target }) => {
    const { value } = target;
    clearTimeout(target.typing);
    target.typing = setTimeout(() => target.isConnected && amend({ ...stale, [name]: value }), 200);
  };
  return h("input.filter", {
    key: name,
    type: "search",
    name,
    value: route[name] ?? "",
    placeholder: label,
    "aria-label": label,
    // Or a reload would bring back text that the address does not have.
    autocomplete: "off",
    oninput,
  });
}

// What was typed belongs to the address that was left. Drawing corrects a field only if it has no focus.
addEventListener("hashchange", () => {
  if (isAmended()) return;
  for (const field of document.querySelectorAll("input.filter")) {
    clearTimeout(field.typing);
    field.blur();
  }
});

/** Links, of which one is current. Each option is a value, with a label if that differs. */
export const choices = (label, name, current, options, stale = {}) =>
  h(
    "nav.choices",
    { "aria-label": label, key: name },
    options.map(([value, text = value]) =>
      h(
        "a",
        { href: changed({ ...stale, [name]: value }), "aria-current": value === (current ?? "") && "true" },
        text,
      ),
    ),
  );

export const offsetOf = (text) => Math.max(Number(text) || 0, 0);

export function pager(name, offset, size, total) {
  const to = (text, start, possible) =>
    h(
      "a.button",
      {
        key: text,
        href: changed({ [name]: possible ? start || "" : offset || "" }),
        "aria-disabled": !possible && "true",
      },
      text,
    );
  return (
    (total > size || offset > 0) &&
    h(
      "div.pager",
      h(
        "span.soft",
        `${number(Math.min(offset + 1, total))}–${number(Math.min(offset + size, total))} of ${number(total)}`,
      ),
      to("Previous", Math.max(offset - size, 0), offset > 0),
      to("Next", offset + size, offset + size < total),
    )
  );
}
