// The dialog that starts a run, and how any run is started from the page.

import { get, mayHaveActed, me, newId, post, runPath, stored } from "../api.js";
import { dialog, form, labelled, notify, optional } from "../dialog.js";
import { h } from "../dom.js";
import { STARS, isObject, typed } from "../json.js";
import { runLink } from "../parts.js";
import { go, refresh } from "../route.js";

const EXAMPLE = "steps:\n  - {id: count, tool: count_lines, args: {path: notes.txt}}\nanswer: ${count}";
const PLAN_HINT =
  "YAML or JSON. If the plan has no answer, or a step fails or is observed, the app's planner takes over. " +
  "It works toward the goal, and may add steps with side effects.";

export const codeField = (rows, placeholder) =>
  h("textarea.code", { rows, placeholder, spellcheck: "false" });

/**
 * Gives a function that starts one run however often it is called, since it names the run itself.
 * The function opens the run only while its dialog is open. `started` is called once the run exists.
 */
export function starter(path, started) {
  let id = newId();
  // The requests that are in progress, or whose outcome is unknown.
  let unanswered = 0;
  return async (body, element) => {
    const named = body.run_id ?? id;
    unanswered++;
    try {
      await post(path, { ...body, run_id: named });
    } catch (error) {
      if (mayHaveActed(error)) {
        error.message += ` The run may have started, as ${named}. Sending this again starts no second one.`;
      } else if (--unanswered > 0 && error.code === "conflict" && named === id) {
        id = newId();
        error.message = `An earlier try, with other values, did start run ${named}. Send this again to start a second run.`;
      }
      throw error;
    }
    started();
    if (element.open) {
      element.close();
      go("run", { id: named });
    } else {
      notify("succeeded", "Run ", runLink(named), " has started.");
      refresh();
    }
  };
}

// Drafts survive an accidental Esc, until their run has started. Keyed by the run that was copied, or "".
const drafts = new Map();

/** A tenant that is not text stays in the principal, so that a copy has the very same one. */
function partsOf(whole = {}) {
  const { tenant, ...principal } = whole;
  return typeof tenant === "string" && tenant === tenant.trim() && tenant
    ? { tenant, principal }
    : { principal: whole };
}

function principalOf(tenant, text) {
  const principal = typed(text, "The principal");
  if (!tenant) return principal;
  if (principal !== undefined && !isObject(principal))
    throw new Error("The principal must be a JSON object.");
  if ((principal?.tenant ?? tenant) !== tenant)
    throw new Error("The principal names another tenant than the field Tenant. Leave one of them out.");
  return { ...principal, tenant };
}

function newDraft(source, given = {}) {
  const fields = {
    goal: h("textarea", { rows: 2, autofocus: true }),
    plan: codeField(6, EXAMPLE),
    input: codeField(2, '{"name": "value"}'),
    tenant: h("input", { type: "text", spellcheck: "false" }),
    principal: codeField(1, '{"user": "ada"}'),
    limits: codeField(1, '{"usd": 2, "seconds": 3600}'),
    tools: codeField(1, '["search", "fs.*"]'),
    world: codeField(1, '{"read": ["prices/*"], "write": ["acme/*"]}'),
    id: h("input", { type: "text" }),
  };
  const values = { ...given, ...partsOf(me.name ? {} : given.principal) };
  if (me.goals_only) values.plan = "";
  for (const [name, field] of Object.entries(fields)) {
    const value = values[name] ?? "";
    field.value = typeof value === "string" ? value : JSON.stringify(value);
    // An empty `world` allows no key, and none allows all.
    if (field.value === "{}" && name !== "world" && typeof value !== "string") field.value = "";
  }
  const start = starter("v1/runs", () => drafts.get(source) === draft && drafts.delete(source));
  const draft = { fields, start, app: given.app, masked: given.masked };
  drafts.set(source, draft);
  return draft;
}

/** Opens the dialog with another run's submission, unless the user has left the view meanwhile. */
export async function reuseRun(source) {
  const address = location.hash;
  const [given, deployment] = await Promise.all([
    get(`${runPath(source, "page")}/submission`),
    get("page/deployment"),
  ]);
  if (address === location.hash && !document.querySelector("dialog[open]"))
    startRun(deployment, source, given);
}

export function startRun(deployment, source = "", given = {}) {
  const { apps = [], planners = [] } = deployment ?? {};
  const unsent = drafts.get(source);
  const draft = unsent ?? newDraft(source, given);
  const { goal, plan, input, tenant, principal, limits, tools, world, id } = draft.fields;
  const names = [...new Set([...(apps.length ? apps : ["default"]), draft.app])].filter(Boolean);
  const preferred = draft.app ?? (names.includes(stored.get("app")) ? stored.get("app") : planners[0]);
  const app = h(
    "select",
    { onchange: () => (draft.app = app.value) },
    names.map((value) =>
      h(
        "option",
        { value, selected: value === preferred },
        value,
        !planners.includes(value) && " (plans only)",
      ),
    ),
  );
  const file = h("input", {
    type: "file",
    hidden: true,
    // Emptied, or picking the same file after an edit would keep its old text.
    onchange: async () => ((plan.value = await file.files[0].text()), (file.value = "")),
  });
  const send = async () => {
    if (draft.masked && [goal, plan, input, tenant, principal].some((field) => field.value.includes(STARS)))
      throw new Error("The form has *** where that run has a secret. Put the value in its place.");
    const body = {
      app: (draft.app = app.value),
      goal: goal.value.trim() || null,
      plan: plan.value.trim() ? plan.value : null,
      input: typed(input.value, "The input"),
      principal: principalOf(tenant.value.trim(), principal.value),
      limits: typed(limits.value, "Limits"),
      tools: typed(tools.value, "Tools"),
      world: typed(world.value, "Keys"),
      run_id: id.value.trim() || null,
    };
    await draft.start(body, element);
    stored.set("app", body.app);
  };
  const discard = () => {
    drafts.delete(source);
    element.close();
    startRun(deployment, source, given);
  };
  const element = dialog(
    "New run",
    () =>
      form(
        "Starting a run",
        send,
        [
          source &&
            h(
              "p",
              "Copied from run ",
              runLink(source),
              ". It reuses no result, so side effects happen again.",
            ),
          unsent &&
            Object.values(draft.fields).some((field) => field.value) &&
            h(
              "p.soft",
              "This is the draft that you left. ",
              h("button.link", { type: "button", onclick: discard }, "Discard it"),
            ),
          labelled("Goal", goal, "For the app's planner."),
          labelled("App", app),
          // Any other token starts runs only for its own principal.
          !me.name && labelled(optional("Tenant"), tenant, "Its users see the run, and its budget pays."),
          !me.goals_only && [
            labelled(optional("Plan"), plan, PLAN_HINT),
            h("button.link", { type: "button", onclick: () => file.click() }, "Read the plan from a file"),
            file,
          ],
          labelled(optional("Input"), input),
          h(
            "details",
            { open: [principal, limits, tools, world, id].some((field) => field.value) },
            h("summary", me.name ? "Limits, tools, keys and id" : "Principal, limits, tools, keys and id"),
            !me.name && labelled("Principal", principal),
            labelled("Limits", limits, "They can only narrow what policy allows."),
            labelled("Tools", tools, "The only ones that the run may use."),
            labelled("Keys", world, "The only shared keys of the world that the run may use."),
            labelled("Run id", id),
          ),
        ],
        h("button.primary", "Start"),
      ),
    { keepsEdits: true },
  );
}
