// The dialog that starts a run.

import { post, stored } from "../api.js";
import { dialog, form, labelled } from "../dialog.js";
import { h } from "../dom.js";
import { typed } from "../json.js";
import { go } from "../route.js";

const EXAMPLE = "steps:\n  - {id: count, tool: count_lines, args: {path: notes.txt}}\nanswer: ${count}";

export const codeField = (rows, placeholder) =>
  h("textarea.code", { rows, placeholder, spellcheck: "false" });

// What was typed outlasts the dialog: it is there after a stray Esc, and for the next run like it.
let fields;

export function startRun(deployment) {
  const { apps = [], planners = [] } = deployment ?? {};
  fields ??= {
    goal: h("textarea", { rows: 2, autofocus: true }),
    plan: codeField(6, EXAMPLE),
    input: codeField(2, '{"name": "value"}'),
    principal: codeField(1, '{"tenant": "acme"}'),
    limits: codeField(1, '{"usd": 2, "seconds": 3600}'),
    id: h("input", { type: "text" }),
  };
  const { goal, plan, input, principal, limits, id } = fields;
  const names = apps.length ? apps : ["default"];
  const preferred = names.includes(stored.get("app")) ? stored.get("app") : planners[0];
  const app = h(
    "select",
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
    onchange: async () => (plan.value = await file.files[0].text()),
  });
  const send = async () => {
    const { run_id: started } = await post("v1/runs", {
      app: app.value,
      goal: goal.value.trim() || null,
      plan: plan.value.trim() ? plan.value : null,
      input: typed(input.value, "The input"),
      principal: typed(principal.value, "The principal"),
      limits: typed(limits.value, "Limits"),
      run_id: id.value.trim() || null,
    });
    stored.set("app", app.value);
    go("run", { id: started });
  };
  dialog("New run", (close) =>
    form(
      () => send().then(close),
      [
        labelled("Goal", goal, "For the app's planner."),
        labelled("App", app),
        labelled(
          ["Plan", h("span.soft", " (optional)")],
          plan,
          "YAML or JSON. With a plan, the goal only describes it.",
        ),
        h("button.link", { type: "button", onclick: () => file.click() }, "Read the plan from a file"),
        file,
        labelled(["Input", h("span.soft", " (optional)")], input),
        h(
          "details",
          { open: [principal, limits, id].some((field) => field.value) },
          h("summary", "Principal, limits and id"),
          labelled("Principal", principal),
          labelled("Limits", limits, "They can only narrow what policy allows."),
          labelled("Run id", id),
        ),
      ],
      h("button.primary", "Start"),
    ),
  );
}
