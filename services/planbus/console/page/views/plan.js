// The plan as a graph or a list, beside the chosen step or else a summary of the run.

import { get, may, me, runPath, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import {
  choices,
  copier,
  documentBlock,
  empty,
  fields,
  filter,
  offsetOf,
  pager,
  problem,
  row,
  section,
  table,
} from "../parts.js";
import { link } from "../route.js";
import { shown, shownByName } from "../values.js";
import { counted, ended, number } from "../format.js";
import { budget } from "./budget.js";
import { verdict } from "./explanation.js";
import { correctFork, mayFork } from "./fork.js";
import { drawable, graph, reveal } from "./graph.js";
import { reuseRun } from "./start.js";
import { action, conditions, reason, remarks, stateTag, tally, words } from "./states.js";
import { stepLink, stepPanel } from "./step.js";

const ROWS = 100;

let revealed;

export function drawn(route) {
  const chosen = `${route.id} ${route.step}`;
  if (route.step && chosen === revealed) return;
  revealed = chosen;
  reveal();
  // On a small screen the panel is below the plan, where a choice would show nothing.
  if (route.step) document.querySelector("aside.panel > header")?.scrollIntoView({ block: "nearest" });
}

export async function load(route, overview) {
  const path = runPath(route.id, "page");
  const query = { step: route.step, status: route.items, offset: route.from };
  const [detail, submission] = await Promise.all([
    route.step && get(`${path}/step`, query).catch(unlessMissing),
    overview.then((run) => run.rejected && get(`${path}/submission`)),
  ]);
  return { detail, submission };
}

export const draw = (run, { detail, submission }, route) =>
  h(
    "div.split",
    submission?.plan ? rejected(run, submission) : canvas(run, detail?.root ?? route.step, route),
    h(
      "aside.card.panel",
      { key: route.step ?? "", "aria-label": "Details" },
      detail ? stepPanel(run, detail, route) : summary(run),
    ),
  );

function canvas(run, selected, route) {
  const fits = drawable(run.nodes);
  const listed = !fits || route.as === "list";
  const body = () => (listed ? list(run.nodes, selected, route) : graph(run, selected, stepLink));
  return h(
    "div.card.canvas",
    h(
      "div.toolbar",
      tally(run.nodes),
      listed && filter(route, "find", "Filter by step, tool or status", { skip: "" }),
      fits
        ? choices("Show the plan as", "as", route.as, [
            ["", "Graph"],
            ["list", "List"],
          ])
        : h("span.soft", "Too large to draw"),
    ),
    run.nodes.length ? body() : empty(whyNoSteps(run)),
  );
}

function whyNoSteps(run) {
  if (run.error && !run.plan_version) return "No plan was accepted";
  return ended(run.status) ? "This run needed no step" : "There is no plan yet";
}

function rejected(run, submission) {
  const correct = run.forked_from
    ? submission.fork && mayFork(run) && (() => correctFork(run, submission))
    : may("client") && (() => reuseRun(run.run_id));
  return h(
    "div.card.panel",
    { key: "rejected" },
    h(
      "header",
      h("h2", "The rejected plan"),
      correct && !me.goals_only && h("button.primary", { onclick: correct }, "Correct the plan…"),
    ),
    documentBlock("the plan", submission.plan),
  );
}

function list(nodes, selected, route) {
  const sought = (route.find ?? "").toLowerCase();
  const found = nodes.filter((node) =>
    `${node.step} ${action(node)} ${words(node.status)}`.toLowerCase().includes(sought),
  );
  const skip = offsetOf(route.skip);
  const line = (node) =>
    row(
      node.step,
      node.step === selected,
      h("td", stateTag(node.status)),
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
      h("td.id.soft", action(node)),
      h(
        "td.soft",
        h(
          "span",
          [...remarks({ ...node, hold: null }), reason(node) ?? node.why, conditions(node)]
            .filter(Boolean)
            .join(" · "),
        ),
      ),
    );
  return h(
    "div.scrolls",
    table("plan", ["Status", "Step", "Tool", "Note"], found.slice(skip, skip + ROWS).map(line)),
    !found.length && empty(`None of ${counted(nodes.length, "step")} matches`),
    pager("skip", skip, ROWS, found.length),
  );
}

function summary(run) {
  const whole = (name) => async () => (await get(runPath(run.run_id, "page"), { whole: true }))[name];
  const given = (name, label) => run[name].size > 2 && section(label, shownByName(run[name], whole(name)));
  return [
    run.failure &&
      section(
        run.stopping ? "Why it is stopping" : "How it ended",
        problem(verdict(run.failure), `${run.error.code}: ${run.error.message}`),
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
