// One run: its heading, what it needs or what went wrong, and its tabs.

import { get, isConfined, may, runPath } from "../api.js";
import { h } from "../dom.js";
import { copier, icon, runLink, status, tag, time } from "../parts.js";
import { headline, kindTag, review } from "../question.js";
import { changed, link } from "../route.js";
import { counted, duration, ended, priced, tenantOf } from "../format.js";
import { cancelRun, deleteRun, retryRun } from "./actions.js";
import * as explanation from "./explanation.js";
import { forkRun, mayFork } from "./fork.js";
import * as plan from "./plan.js";
import { reuseRun } from "./start.js";
import * as versions from "./versions.js";
import * as waterfall from "./waterfall.js";

const TABS = new Map([
  ["", ["Plan", plan]],
  ["waterfall", ["Waterfall", waterfall]],
  ["explanation", ["Explanation", explanation]],
  ["versions", ["Versions", versions]],
]);
const QUESTIONS_SHOWN = 3;
const tabOf = (route) => (TABS.get(route.tab) ?? TABS.get(""))[1];

export const title = ({ run }) => [kindOf(run), run.goal || run.run_id].filter(Boolean).join(": ");
export const concerns = ({ runs, more }, route) => more || runs.includes(route.id);
// An unfinished run is polled: its clock advances, and its children's records cause no notification for it.
export const pause = ({ run }) => (ended(run.status) ? 30_000 : run.status === "waiting" ? 5000 : 1000);
export const drawn = (route) => tabOf(route).drawn?.(route);

export async function load(route) {
  const overview = get(runPath(route.id ?? " ", "page"));
  const [run, part] = await Promise.all([overview, tabOf(route).load(route, overview)]);
  return { run, part };
}

export function draw({ run, part }, route) {
  const tab = ([name, [label, view]], index) =>
    h(
      "a",
      {
        href: changed({ tab: name }),
        "aria-current": view === tabOf(route) && "true",
        "data-key": index + 1,
      },
      label,
      view === versions && run.plan_version > 1 && h("span.count", run.plan_version),
    );
  return [
    heading(run, route),
    h("div.alerts", findings(run), questions(run)),
    h("nav.tabs", { "aria-label": "Parts of the run" }, [...TABS].map(tab)),
    h("div.tab", { key: route.tab ?? "" }, tabOf(route).draw(run, part, route)),
  ];
}

const kindOf = (run) => (run.retry_of ? "Retry" : run.forked_from && "Fork");

function heading(run, route) {
  const tenant = tenantOf(run.principal.value);
  const facts = [
    [h("span.id", run.run_id), copier("the run's id", () => run.run_id)],
    run.started_at
      ? h("a.soft", { href: link("runs", { app: run.app }) }, run.app)
      : "No router has seen it yet",
    tenant && `tenant ${tenant}`,
    run.started_at && ["started ", time(run.started_at)],
    run.started_at && duration(run.seconds),
    priced(run.cost.total),
    run.parent && ["child of ", runLink(run.parent)],
    run.forked_from && [`${kindOf(run).toLowerCase()} of `, runLink(run.forked_from)],
    run.retried_as && ["retried as ", runLink(run.retried_as)],
    run.thread && ["thread ", h("a.id", { href: link("thread", { id: run.thread }) }, run.thread)],
    run.trigger && [
      "trigger ",
      isConfined() ? run.trigger : h("a.id", { href: link("triggers") }, run.trigger),
    ],
  ];
  return h(
    "header.heading",
    h(
      "div.about",
      h(
        "div.title",
        run.stopping ? status("running", "stopping") : status(run.status),
        kindOf(run) && tag(kindOf(run), "planner"),
        h("h1", { title: run.goal?.slice(0, 1000) }, run.goal || `Run ${run.run_id}`),
      ),
      h(
        "ul.meta",
        facts.filter(Boolean).map((fact) => h("li", fact)),
      ),
    ),
    h("div.actions", actions(run, route)),
  );
}

function actions(run, route) {
  const button = (selector, text, onclick, key) => h(selector, { key: text, "data-key": key, onclick }, text);
  const over = ended(run.status);
  // A thread goes on with its next message, and a child run is retried with its top run.
  const retryable = over && run.error && !(run.retried_as || run.rejected || run.thread || run.parent);
  return [
    retryable && may("admin") && button("button", "Retry…", () => retryRun(run)),
    run.started_at &&
      may("client") &&
      !(run.parent || run.forked_from) &&
      button("button", "New run like this…", () => reuseRun(run.run_id)),
    run.started_at &&
      mayFork(run) &&
      button("button", "Fork…", () => forkRun(run, { before: route.step?.replace(/^undo:/, "") }), "f"),
    !over && may("client") && button("button.danger", "Cancel…", () => cancelRun(run), "c"),
    over && may("admin") && button("button.danger", "Delete…", () => deleteRun(run)),
  ];
}

function alert({ cause, layer, who, summary, step, run_id: id }, look, run) {
  return h(
    "div.alert",
    { key: look, class: `is-${look}` },
    icon(look),
    cause !== "paused" && tag(who, layer),
    h("strong.id", cause),
    h("span.says", { title: summary }, summary),
    (step || id !== run.run_id) &&
      h("a", { href: link("run", { id, step }) }, step ? `Step ${step}` : "Child run"),
    h("a", { href: changed({ tab: "explanation" }) }, "Why?"),
  );
}

const findings = ({ failure, paused, ...run }) => [
  failure && alert(failure, failure.cause === "cancelled" ? "cancelled" : "failed", run),
  paused && alert(paused, "waiting", run),
];

function questions(run) {
  const line = (question) =>
    h(
      "div.alert.is-waiting",
      { key: question.id },
      icon("waiting"),
      h("strong", headline(question)),
      kindTag(question),
      h("span.says.soft", question.step && `step ${question.step}`, question.why && `: ${question.why}`),
      h("button.primary", { "data-key": "r", onclick: () => review(question) }, "Review…"),
    );
  const rest = run.open_questions - Math.min(run.questions.length, QUESTIONS_SHOWN);
  return [
    run.questions.slice(0, QUESTIONS_SHOWN).map(line),
    rest > 0 && h("a.rest", { href: link("inbox") }, `${counted(rest, "more question")} in the inbox`),
  ];
}
