// The dialog that forks a run. It says what would be repeated before anything starts.

import { get, post, runPath } from "../api.js";
import { dialog, form, labelled } from "../dialog.js";
import { h, show } from "../dom.js";
import { typed } from "../json.js";
import { fields, problem } from "../parts.js";
import { counted, some, toolName } from "../format.js";
import { codeField, starter } from "./start.js";

const FATES = { took_effect: "took effect", unknown: "may have taken effect", undone: "was undone" };

// Kept by source run until its fork is known to have started, so that reopening the dialog makes no second
// fork.
const starters = new Map();

export function forkRun(run, chosen) {
  const id = run.run_id;
  if (!starters.has(id))
    starters.set(
      id,
      starter(`${runPath(id)}/fork`, () => starters.delete(id)),
    );
  const start = starters.get(id);
  // Of a step's items, only the chosen one is offered.
  const steps = run.nodes
    .filter((node) => !node.undo && !node.retired)
    .flatMap(({ step, items }) => (items && chosen?.startsWith(`${step}[`) ? [step, chosen] : [step]));
  const before = h(
    "select",
    { autofocus: true },
    h("option", { value: "" }, "Only what did not finish"),
    steps.map((value) =>
      h("option", { value, selected: value === chosen }, `${value}, and all that depends on it`),
    ),
  );
  const numbers = Array.from({ length: run.plan_version }, (_, index) => index + 1);
  const version = h(
    "select",
    { onchange: () => (editor.open || plan.value) && showPlan() },
    h("option", { value: "" }, "The last"),
    numbers.map((value) => h("option", { value }, `Version ${value}`)),
  );
  const [input, limits, plan] = [
    codeField(2, '{"name": "new value"}'),
    codeField(1, '{"usd": 5}'),
    codeField(12),
  ];
  const preview = h("div.preview", { role: "status" });
  let [original, turn, timer] = ["", 0, 0];
  const body = () => ({
    before: before.value || null,
    version: Number(version.value) || null,
    input: typed(input.value, "The input"),
    limits: typed(limits.value, "Limits"),
    plan: plan.value.trim() && plan.value !== original ? plan.value : null,
  });
  const look = async () => {
    const mine = ++turn;
    let told;
    try {
      told = describe(await post(`${runPath(id)}/fork/preview`, body()));
    } catch (error) {
      told = problem("It cannot be forked so", error.message);
    }
    if (mine === turn) show(preview, told);
  };
  /** An unedited plan is not sent, so the box must hold that of the chosen version, or nothing. */
  const showPlan = async () => {
    const wanted = version.value;
    if (plan.value === original) plan.value = "";
    const { text } = await get(`${runPath(id, "page")}/versions`, { version: wanted });
    if (wanted !== version.value) return;
    plan.value ||= text;
    original = text;
  };
  const editor = h(
    "details",
    { ontoggle: () => plan.value || showPlan() },
    h("summary", "Edit the plan or the limits"),
    labelled("Plan", plan),
    labelled("Limits to replace", limits),
  );
  const element = dialog("Fork this run", () =>
    form(
      `Forking run ${id}`,
      () => start(body(), element),
      h(
        "div",
        { oninput: () => (clearTimeout(timer), (timer = setTimeout(look, 250))) },
        labelled("Run again", before),
        numbers.length > 1 && labelled("From which version of the plan", version),
        labelled(["Inputs to replace", h("span.soft", " (optional)")], input),
        editor,
        preview,
      ),
      h("button.primary", "Start the fork"),
    ),
  );
  look();
}

function describe({ reused, to_run: toRun, repeats, plan_version: version }) {
  const repeat = (each) =>
    h(
      "p",
      h("strong.id", each.step),
      `: ${toolName(each.pool)} `,
      h("code", each.args),
      `, which ${FATES[each.fate]}`,
    );
  return [
    fields(
      ["Reuses", some(reused) || "nothing"],
      ["Runs", some(toRun) || (version ? "nothing" : "what is planned")],
      ["Repeats", !repeats.length && "no side effect"],
    ),
    repeats.length > 0 &&
      h(
        "div.problem.is-waiting",
        h("strong", `It repeats ${counted(repeats.length, "side effect")}, each after a new approval`),
        repeats.slice(0, 50).map(repeat),
      ),
  ];
}
