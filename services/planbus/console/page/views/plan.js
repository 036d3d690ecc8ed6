// The plan as a graph or a list, beside the chosen step or else a summary of the run.

import { get, runPath, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import {
  choices,
  copier,
  empty,
  fields,
  filter,
  pager,
  problem,
  row,
  section,
  status,
  table,
} from "../parts.js";
import { link } from "../route.js";
import { shown, shownByName } from "../values.js";
import { counted, ended, number, toolName } from "../format.js";
import { budget } from "./budget.js";
import { drawable, graph, reveal } from "./graph.js";
import { remarks, stepLink, stepPanel, tally } from "./step.js";

const ROWS = 100;

export const drawn = reveal;

export const load = (route) =>
  route.step &&
  get(`${runPath(route.id, "page")}/step`, {
    step: route.step,
    status: route.items,
    offset: route.from,
  }).catch(unlessMissing);

export function draw(run, detail, route) {
  const selected = detail?.parent ?? route.step;
  const fits = drawable(run.nodes);
  const listed = !fits || route.as === "list";
  const counts = Object.entries(Object.groupBy(run.nodes, (node) => node.status)).map(([name, all]) => [
    name,
    all.length,
  ]);
  const body = () => (listed ? list(run.nodes, selected, route) : graph(run.nodes, selected, stepLink));
  return h(
    "div.split",
    h(
      "div.card.canvas",
      h(
        "div.toolbar",
        h("span.tally", tally(Object.fromEntries(counts))),
        listed && filter(route, "find", "Filter by step, tool or status", { skip: "" }),
        fits
          ? choices("Show the plan as", "as", route.as, [
              ["", "Graph"],
              ["list", "List"],
            ])
          : h("span.soft", "Too large to draw"),
      ),
      run.nodes.length
        ? body()
        : empty(
            run.error
              ? "No plan was accepted"
              : ended(run.status)
                ? "This run needed no step"
                : "There is no plan yet",
          ),
    ),
    h(
      "aside.card.panel",
      { key: route.step ?? "", "aria-label": "Details" },
      detail ? stepPanel(run, detail, route) : summary(run),
    ),
  );
}

function list(nodes, selected, route) {
  const sought = (route.find ?? "").toLowerCase();
  const found = nodes.filter((node) =>
    `${node.step} ${node.tool} ${node.status}`.toLowerCase().includes(sought),
  );
  const skip = Number(route.skip) || 0;
  const line = (node) =>
    row(
      node.step,
      node.step === selected,
      h("td", status(node.status)),
      h(
        "td.id",
        h(
          "a",
          {
            href: stepLink(node.step),
            "data-row": "follow",
            "aria-current": node.step === selected && "true",
          },
          node.step,
        ),
      ),
      h("td.id.soft", toolName(node.tool)),
      h("td.soft", [...remarks(node), node.error?.message ?? node.why].filter(Boolean).join(" · ")),
    );
  return h(
    "div.scrolls",
    table("steps", ["Status", "Step", "Tool", "Note"], found.slice(skip, skip + ROWS).map(line)),
    !found.length && empty(`None of ${counted(nodes.length, "step")} matches`),
    pager("skip", skip, ROWS, found.length),
  );
}

function summary(run) {
  const whole = (name) => async () => (await get(runPath(run.run_id, "page"), { whole: true }))[name];
  const given = (name, label) => run[name].size > 2 && section(label, shownByName(run[name], whole(name)));
  return [
    run.error &&
      section(
        run.stopping ? "Why it is stopping" : "How it ended",
        problem(`${run.error.code}, in the ${run.error.layer} layer`, run.error.message),
      ),
    run.result && section("Answer", shown(run.result, whole("result"))),
    run.goal?.length > 100 && section("Goal", h("p.prose", run.goal)),
    section("Budget", budget(run.cost)),
    given("input", "Input"),
    given("principal", "Principal"),
    section(
      "Run",
      fields(
        ["Plan", run.plan_version > 0 && `version ${number(run.plan_version)}`],
        ["Trace", [h("span.id", run.trace_id), copier("the trace's id", () => run.trace_id)]],
        ["World", h("a", { href: link("world", { run: run.run_id }) }, "This run's own keys")],
      ),
    ),
  ];
}
