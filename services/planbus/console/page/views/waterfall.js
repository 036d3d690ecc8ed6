// A run's time, across planner, router, executors and people.

import { get, runPath } from "../api.js";
import { h } from "../dom.js";
import { choices, empty } from "../parts.js";
import { link } from "../route.js";
import { counted, duration } from "../format.js";

const WAITS = { queue: "queued", throttle: "queued", registry: "queued", backoff: "timer", delay: "timer" };
const LEGEND = [
  ["planner", "planner"],
  ["router", "router"],
  ["executor", "executor"],
  ["person", "a person"],
  ["queued", "queued"],
  ["timer", "back-off or delay"],
  ["failed", "failed"],
];
const across = ({ left, right }) => ({ left: `${left}%`, width: `${right - left}%` });

export const load = (route) => get(`${runPath(route.id, "page")}/waterfall`, { unfold: route.unfold });

export function draw(run, { bars, cuts, ticks, left_out: leftOut }, route) {
  if (!bars.length) return h("div.card", empty("Nothing has happened yet"));
  const spaced = ticks.filter(
    ([place], index) => index === ticks.length - 1 || ticks[index + 1][0] - place > 11,
  );
  const tick = ([place, seconds]) =>
    h("span", { style: { left: `${place}%`, translate: `-${place}%` } }, duration(seconds));
  const cutMarks = () =>
    cuts.map((cut) => h("i.cut", { style: across(cut), title: `${duration(cut.seconds)}, not to scale` }));
  return h(
    "div.card.canvas",
    h(
      "div.toolbar",
      h(
        "ul.legend",
        LEGEND.map(([tone, text]) => h("li", h("i.piece", { class: `is-${tone}` }), text)),
        h("li", h("i.dot"), "critical path"),
        cuts.length > 0 && h("li", h("i.cut"), "not to scale"),
      ),
      (route.unfold || bars.some((bar) => bar.folded)) &&
        choices("Rows", "unfold", route.unfold, [
          ["", "Folded"],
          ["true", "Every row"],
        ]),
    ),
    h(
      "div.scrolls",
      h(
        "table.waterfall",
        h(
          "thead",
          h(
            "tr",
            h("th", "What"),
            h("th.number", "Took"),
            h("th", h("div.ruler", spaced.map(tick))),
            h("th", "Who"),
            h("th", "Note"),
          ),
        ),
        h(
          "tbody",
          bars.map((bar) => line(bar, cutMarks())),
        ),
      ),
      leftOut > 0 &&
        h("p.soft.pager", `${counted(leftOut, "more row")} would not fit. The plan lists a step's items.`),
    ),
  );
}

function line(bar, cutMarks) {
  const piece = (each) => {
    const working = each.kind === "work" || bar.pieces.length === 1;
    const tone = WAITS[each.kind] ?? (bar.failed && working ? "failed" : each.layer);
    return h("i.piece", {
      class: `is-${tone}`,
      style: across(each),
      title: `${each.kind}: ${duration(each.seconds)}`,
    });
  };
  const label = bar.step
    ? h("a", { href: link("run", { id: bar.run_id, step: bar.step }), "data-row": true }, bar.label)
    : bar.label;
  return h(
    "tr",
    { class: bar.critical && "critical" },
    h(
      "td",
      { style: { "--depth": bar.depth }, title: bar.label },
      h("i.dot", bar.critical && { role: "img", "aria-label": "critical" }),
      label,
    ),
    h("td.number", duration(bar.seconds)),
    h(
      "td",
      h(
        "div.lane",
        bar.pieces.length ? bar.pieces.map(piece) : h("i.extent", { style: across(bar) }),
        cutMarks,
      ),
    ),
    h("td.soft", { title: bar.who }, bar.who),
    h(
      "td",
      { class: `${bar.failed ? "fault" : "soft"}${bar.pieces.length ? "" : " counts"}`, title: bar.note },
      bar.note,
    ),
  );
}
