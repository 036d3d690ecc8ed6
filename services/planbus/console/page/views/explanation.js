// Which layer a failure or a delay lay with, the story of the run, and where time and money went.

import { get, runPath } from "../api.js";
import { h } from "../dom.js";
import { fields, runLink, section } from "../parts.js";
import { link } from "../route.js";
import { counted, duration, ended, number, priced, some } from "../format.js";
import { budget, meter } from "./budget.js";

const FAILURE_EVENTS = ["step_failed", "run_stopping", "plan_rejected", "outcome_unknown", "consult_failed"];
const WARNING_EVENTS = ["retrying", "fell_back", "question_asked"];
const [FIRST, LAST, SPENDERS] = [100, 300, 8];
// A run that ends sooner than this has no delay worth explaining.
const QUICK_SECONDS = 1;

export const load = (route) => get(`${runPath(route.id)}/explanation`);

const leadOf = ({ cause }) => (cause === "cancelled" ? "It was stopped by" : "The failure lay with");

export const verdict = (failure) => `${leadOf(failure)} ${failure.who}`;

export function draw(run, found) {
  const { failure, delay, seconds } = found;
  const most = delay && found.layers[delay.layer] >= seconds / 2 ? "Most" : "The largest share";
  const layer = ([name, time]) => meter(name, seconds && time / seconds, duration(time), name);
  return h(
    "div.split",
    h(
      "div.card.panel",
      failure && finding(leadOf(failure), failure, run),
      delay &&
        (seconds >= QUICK_SECONDS || !ended(found.status)) &&
        !failure?.summary.includes(delay.summary) &&
        finding(delay.cause === "paused" ? "It waits for" : `${most} of the time lay with`, delay, run),
      found.skipped.length > 0 &&
        h("p", `It went on without optional steps that failed: ${some(found.skipped)}.`),
      found.story.length > 0 && section("Story", story(found.story, run)),
    ),
    h(
      "aside.card.panel",
      section("Critical path, by layer", h("dl.meters", Object.entries(found.layers).map(layer))),
      spenders(found.cost),
      section("Budget", budget(found.cost)),
    ),
  );
}

// The advice names commands as the terminal does, between backticks.
const advice = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

const finding = (lead, { layer, who, summary, evidence, advice: next, run_id: id, step }, run) =>
  h(
    "section.finding",
    { class: `is-${layer}` },
    h("h2", `${lead} `, h("em", who)),
    fields(
      ["Cause", summary],
      ["Evidence", evidence.length > 0 && evidence.map((each) => h("p", each))],
      [
        "Where",
        (step || id !== run.run_id) && [
          step && h("a.id", { href: link("run", { id, step }) }, step),
          id !== run.run_id && [" in child run ", runLink(id)],
        ],
      ],
      ["Next", next && advice(next)],
    ),
  );

function story(entries, run) {
  const line = (entry) =>
    h(
      "li",
      {
        class: FAILURE_EVENTS.includes(entry.event)
          ? "is-failed"
          : WARNING_EVENTS.includes(entry.event)
            ? "is-waiting"
            : entry.event === "plan_accepted"
              ? "is-planner"
              : "is-pending",
      },
      h("span.number.soft", duration(entry.at - run.started_at)),
      h(
        "div",
        entry.text,
        entry.repeats > 0 && h("span.soft", ` (and ${number(entry.repeats)} more like it)`),
        entry.changes.length > 0 &&
          h("pre.soft", entry.changes.slice(0, 8).join("\n"), entry.changes.length > 8 && "\n…"),
      ),
    );
  const gap = entries.length - FIRST - LAST;
  if (gap <= 0) return h("ol.story", entries.map(line));
  const note = h(
    "li.is-pending",
    h("span"),
    h("div.soft", `${counted(gap, "more line")}, which planbus explain --all tells`),
  );
  return h("ol.story", entries.slice(0, FIRST).map(line), note, entries.slice(-LAST).map(line));
}

function spenders({ total, planner, steps }) {
  const size = (cost) => (total.usd ? cost.usd / total.usd : cost.tokens / total.tokens);
  const all = [
    ["planning", planner, "planner"],
    ...Object.entries(steps).map((each) => [...each, "executor"]),
  ];
  const dearest = all.filter(([, cost]) => priced(cost)).sort((a, b) => size(b[1]) - size(a[1]));
  return (
    dearest.length > 0 &&
    section(
      "Cost",
      h(
        "dl.meters",
        dearest.slice(0, SPENDERS).map(([name, cost, tone]) => meter(name, size(cost), priced(cost), tone)),
      ),
      dearest.length > SPENDERS && h("p.soft", `and ${counted(dearest.length - SPENDERS, "other step")}`),
    )
  );
}
