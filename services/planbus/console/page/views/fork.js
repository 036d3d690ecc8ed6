// The dialog that forks a run. It says what would be repeated or rejected before anything starts.

import { get, may, me, post, runPath } from "../api.js";
import { dialog, form, labelled, optional } from "../dialog.js";
import { h, show } from "../dom.js";
import { STARS, typed } from "../json.js";
import { fields, problem } from "../parts.js";
import { counted, some, toolName } from "../format.js";
import { codeField, starter } from "./start.js";

const FATES = { took_effect: "took effect", unknown: "may have taken effect", undone: "was undone" };

// Kept by source run until its fork is known to have started, so that reopening the dialog makes no second
// fork.
const starters = new Map();

const canonical = (principal) => JSON.stringify(Object.entries(principal).sort());
const stepOf = (key) => key.split("[")[0];
const text = (values = {}) => JSON.stringify(values).replace(/^{}$/, "");

/** A fork keeps its source's principal, so a named user may fork only their own runs. */
export const mayFork = (run) =>
  may("client") && (!me.name || canonical(run.principal.value) === canonical(me.principal));

/** Opens the dialog on the source of a fork whose plan was rejected, with all that the fork was given. */
export async function correctFork(rejected, { fork, plan, masked }) {
  const address = location.hash;
  const source = await get(runPath(rejected.forked_from, "page"));
  if (address === location.hash && !document.querySelector("dialog[open]"))
    forkRun(source, { ...fork, plan, masked });
}

/**
 * `given` has what the form starts with: `before`, `version`, `input`, `limits`, and `plan` as text. With
 * `masked`, they come from a run that hides something in them.
 */
export function forkRun(run, given) {
  const id = run.run_id;
  if (!starters.has(id))
    starters.set(
      id,
      starter(`${runPath(id)}/fork`, () => starters.delete(id)),
    );
  const start = starters.get(id);
  const numbers = Array.from({ length: run.plan_version }, (_, index) => index + 1);
  const version = h(
    "select",
    { onchange: () => (editor.open && plan.load(), before.load().then(look)) },
    h("option", { value: "" }, "The last"),
    numbers.map((value) => h("option", { value, selected: value === given.version }, `Version ${value}`)),
  );
  const chosenVersion = () => Number(version.value) || null;
  const before = stepChoice(run, given.before, chosenVersion);
  const plan = planBox(id, given.plan, () => chosenVersion() ?? run.plan_version);
  const [input, limits] = [codeField(2, '{"name": "new value"}'), codeField(1, '{"usd": 5}')];
  [input.value, limits.value] = [text(given.input), text(given.limits)];
  const preview = h("div.preview", { role: "status" });
  let [turn, timer] = [0, 0];
  const body = () => {
    if (given.masked && [input.value, plan.edited()].some((each) => each?.includes(STARS)))
      throw new Error(
        "The form has *** where the rejected run may have a secret. Put the value in its place.",
      );
    return {
      before: before.element.value || null,
      version: chosenVersion(),
      input: typed(input.value, "The input"),
      limits: typed(limits.value, "Limits"),
      plan: plan.edited(),
    };
  };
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
  const editor = h(
    "details",
    { open: Boolean(given.plan || limits.value), ontoggle: () => editor.open && plan.load() },
    h("summary", me.goals_only ? "Edit the limits" : "Edit the plan or the limits"),
    !me.goals_only && labelled("Plan", plan.element),
    labelled("Limits to replace", limits),
  );
  const element = dialog(given.plan ? `Fork run ${id} again` : "Fork this run", () =>
    form(
      `Forking run ${id}`,
      () => start(body(), element),
      [
        h(
          "div.options",
          { oninput: () => (clearTimeout(timer), (timer = setTimeout(look, 250))) },
          labelled("Run again", before.element),
          numbers.length > 1 && labelled("From which version of the plan", version),
          !me.goals_only && labelled(optional("Inputs to replace"), input),
          editor,
        ),
        preview,
      ],
      h("button.primary", "Start the fork"),
    ),
  );
  element.classList.add("fork");
  before.load().then(look);
}

/** Offers the steps that a fork from the chosen version would have. Of their items, only the `chosen` one. */
function stepChoice(run, chosen, version) {
  const element = h("select", { autofocus: true });
  const offer = (steps, wanted) => {
    const option = (value) => h("option", { value }, `${value}, and all that depends on it`);
    element.replaceChildren(h("option", { value: "" }, "Only what did not finish"), ...steps.map(option));
    element.value = steps.includes(wanted) ? wanted : "";
  };
  const load = async () => {
    const asked = version();
    // If there can be no such fork, the preview says why.
    const all = await post(`${runPath(run.run_id)}/fork/preview`, { version: asked }).catch(() => null);
    if (!all || asked !== version()) return;
    const steps = new Set([...all.reused.map(stepOf), ...all.to_run]);
    // An earlier version is taken as it was accepted, when no step of it had items yet.
    const withItem = (step) => (!asked && chosen?.startsWith(`${step}[`) ? [step, chosen] : [step]);
    const inOrder = new Set([
      ...run.nodes.map((node) => node.step).filter((step) => steps.has(step)),
      ...steps,
    ]);
    offer([...inOrder].flatMap(withItem), element.value);
  };
  // Until the server has answered: what the last version lists.
  const listed = run.nodes.filter((node) => !node.unlisted).map((node) => node.step);
  offer([...new Set([...listed, chosen])].filter(Boolean), chosen);
  return { element, load };
}

/** The plan of the chosen version. Each version keeps its own edit, and an unedited plan is not sent. */
function planBox(id, edit, version) {
  const [originals, edits] = [new Map(), new Map(edit ? [[version(), edit]] : [])];
  const element = codeField(12);
  element.oninput = () => edits.set(version(), element.value);
  const fill = () => {
    element.value = edits.get(version()) ?? originals.get(version()) ?? "";
    element.readOnly = !(edits.has(version()) || originals.has(version()));
  };
  const load = async () => {
    const wanted = version();
    fill();
    if (originals.has(wanted)) return;
    originals.set(wanted, (await get(`${runPath(id, "page")}/versions`, { version: wanted || "" })).text);
    if (!edits.has(version())) fill();
  };
  const edited = () => {
    const written = edits.get(version());
    return written?.trim() && written !== originals.get(version()) ? written : null;
  };
  return { element, load, edited };
}

function describe({ reused, to_run: toRun, repeats, problems, plan_version: version }) {
  if (problems.length) {
    const lines = problems.map(({ step, message }) => (step ? `Step ${step}: ${message}` : message));
    return problem("Its plan would be rejected", lines.join("\n"));
  }
  const repeat = (each) =>
    h(
      "p",
      h("strong.id", each.step),
      `: ${toolName(each.pool)} `,
      h("code", each.args),
      `, which ${FATES[each.fate]}`,
    );
  return [
    repeats.length > 0 &&
      h(
        "div.problem.is-waiting",
        h("strong", `It repeats ${counted(repeats.length, "side effect")}, each after a new approval`),
        h("div.repeats", { tabindex: 0 }, repeats.slice(0, 50).map(repeat)),
      ),
    fields(
      ["Repeats", !repeats.length && "no side effect"],
      ["Reuses", some(reused) || "nothing"],
      ["Runs", some(toRun) || (version ? "nothing" : "what is planned")],
    ),
  ];
}
