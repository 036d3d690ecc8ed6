// One run: its heading, what it needs or what went wrong, and its tabs.

import { get, may, me, post, runPath, signer } from "../api.js";
import { dialog, form, labelled, toast } from "../dialog.js";
import { h } from "../dom.js";
import { copier, icon, runLink, status, tag, time } from "../parts.js";
import { headline, kindTag, review } from "../question.js";
import { changed, link, refresh } from "../route.js";
import { counted, duration, ended, priced } from "../format.js";
import * as explanation from "./explanation.js";
import { forkRun } from "./fork.js";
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

export const title = ({ run }) => run.goal || run.run_id;
export const concerns = ({ runs, more }, route) => more || runs.includes(route.id);
// An unfinished run is polled: its clock advances, and its children's records cause no notification for it.
export const pause = ({ run }) => (ended(run.status) ? 30_000 : run.status === "waiting" ? 5000 : 1000);
export const drawn = (route) => tabOf(route).drawn?.(route);

export async function load(route) {
  const [run, part] = await Promise.all([get(runPath(route.id ?? " ", "page")), tabOf(route).load(route)]);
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
    h("div.alerts", failure(run), questions(run)),
    h("nav.tabs", { "aria-label": "Parts of the run" }, [...TABS].map(tab)),
    h("div.tab", { key: route.tab ?? "" }, tabOf(route).draw(run, part, route)),
  ];
}

function heading(run, route) {
  const facts = [
    [h("span.id", run.run_id), copier("the run's id", () => run.run_id)],
    run.started_at
      ? h("a.soft", { href: link("runs", { app: run.app }) }, run.app)
      : "No router has seen it yet",
    run.started_at && ["started ", time(run.started_at)],
    run.started_at && duration(run.seconds),
    priced(run.cost.total),
    run.parent && ["child of ", runLink(run.parent)],
    run.forked_from && ["fork of ", runLink(run.forked_from)],
  ];
  return h(
    "header.heading",
    h(
      "div.about",
      h(
        "div.title",
        run.stopping ? status("running", "stopping") : status(run.status),
        h("h1", { title: run.goal?.slice(0, 1000) }, run.goal || `Run ${run.run_id}`),
      ),
      h(
        "ul.meta",
        facts.filter(Boolean).map((fact) => h("li", fact)),
      ),
    ),
    run.started_at &&
      may("client") &&
      !(run.parent || run.forked_from) &&
      h("button", { key: "reuse", onclick: () => reuseRun(run.run_id) }, "New run like this…"),
    run.started_at &&
      may("client") &&
      (!me.name || run.principal.value?.user === me.name) &&
      h("button", { key: "fork", "data-key": "f", onclick: () => forkRun(run, route.step) }, "Fork…"),
    !ended(run.status) &&
      may("client") &&
      h("button.danger", { key: "cancel", "data-key": "c", onclick: () => cancelRun(run) }, "Cancel…"),
  );
}

function failure({ failure: found, error, run_id: own }) {
  if (!error) return null;
  const {
    cause,
    layer,
    summary,
    step,
    run_id: id,
  } = found ?? { ...error, cause: error.code, summary: error.message, run_id: own };
  const look = cause === "cancelled" ? "cancelled" : "failed";
  return h(
    "div.alert",
    { key: "failure", class: `is-${look}` },
    icon(look),
    tag(layer, layer),
    h("strong.id", cause),
    h("span.says", { title: summary }, summary),
    (step || id !== own) && h("a", { href: link("run", { id, step }) }, step ? `Step ${step}` : "Child run"),
    h("a", { href: changed({ tab: "explanation" }) }, "Why?"),
  );
}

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

function cancelRun(run) {
  const reason = h("input", { type: "text", autofocus: true });
  dialog("Cancel this run?", (close) =>
    form(
      `Cancelling run ${run.run_id}`,
      async () => {
        await post(`${runPath(run.run_id)}/cancel`, { reason: reason.value, by: signer() });
        close();
        toast(`The cancellation of run ${run.run_id} is stored.`);
        refresh();
      },
      [
        h(
          "p",
          "No further step starts, and finished steps that have an undo are undone. A call that is under way may still take effect.",
        ),
        labelled(["Reason", h("span.soft", " (optional)")], reason),
      ],
      h("button.danger", "Cancel the run"),
    ),
  );
}
