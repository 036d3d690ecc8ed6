// The keyboard. No single key approves, denies or cancels: each only leads to the button that does.

import { dialog } from "./dialog.js";
import { h } from "./dom.js";
import { places } from "./menu.js";
import { go, replace } from "./route.js";

const HELP = [
  ["j|k", "Next and previous row. Enter opens it"],
  ["/", "Filter"],
  ["n", "New run"],
  ["1|2|3|4", "A run's plan, waterfall, explanation, versions"],
  ["↑|↓|←|→", "Move through the graph"],
  ["r", "Review a run's question"],
  ["f|c", "Fork, cancel"],
  ["a|d", "Go to Approve or the answer, and to Deny. Enter presses the button"],
  ["Ctrl Enter", "Send a form"],
  ["Esc", "Leave a field, a dialog or a selection"],
];

export function help() {
  const keys = (text) => text.split("|").map((key) => h("kbd", key));
  dialog("Keys", () =>
    h(
      "dl.keys",
      [...places().map(({ key, label }) => [`g ${key}`, label]), ...HELP].map(([text, meaning]) => [
        h("dt", keys(text)),
        h("dd", meaning),
      ]),
    ),
  );
}

function moveRow(scope, by) {
  const rows = [...scope.querySelectorAll("[data-row]")];
  const focused = rows.indexOf(document.activeElement);
  const from = focused >= 0 ? focused : rows.findIndex((row) => row.ariaCurrent);
  const row = rows[from < 0 ? 0 : Math.min(Math.max(from + by, 0), rows.length - 1)];
  row?.focus();
  if (row?.dataset.row === "follow") replace(row.href);
}

function press(scope, key) {
  const target = [...scope.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  if (!target?.closest("form")) target?.click();
  else (target.querySelector("input, textarea, select, button") ?? target).focus();
  return target;
}

let leader = -Infinity;

export function onKey(event) {
  const { key, target } = event;
  const open = document.querySelector("dialog[open]");
  const scope = open ?? document;
  const place = places().find((each) => each.key === key);
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (target.matches("input:not([type=radio], [type=checkbox]), textarea, select")) {
    if (open) return;
    if (key === "Escape") target.blur();
    else if (target.matches(".filter") && (key === "ArrowDown" || key === "Enter")) moveRow(scope, 1);
    else return;
  } else if (event.timeStamp - leader < 1500 && place) go(place.view);
  else if (key === "j" || key === "k") moveRow(scope, key === "j" ? 1 : -1);
  else if (key === "/") scope.querySelector(".filter")?.focus();
  else if (key !== "g" && !press(scope, key)) return;
  leader = key === "g" && !open ? event.timeStamp : -Infinity;
  event.preventDefault();
}
