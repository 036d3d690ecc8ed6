// Cancelling, retrying and deleting the runs that match the list's filters. A dry run names them first, and
// the request that follows is confined to those.

import { may, mayHaveActed, post, signer } from "../api.js";
import { dialog, form, notify, reasonField } from "../dialog.js";
import { h, show } from "../dom.js";
import { fields, problem, runLink } from "../parts.js";
import { refresh } from "../route.js";
import { counted, ended, number } from "../format.js";
import { described, filtersOf } from "./filters.js";

const ACTIONS = {
  cancel: {
    verb: "Cancel",
    role: "client",
    suits: (status) => !ended(status),
    effect:
      "No further step starts, in these runs or their child runs, and finished steps that have an undo are " +
      "undone. A call that is under way may still take effect.",
    outcome: "The cancellations are stored. A run that ends before its cancellation is read stays as it is.",
  },
  retry: {
    verb: "Retry",
    role: "admin",
    suits: (status) => ["failed", "cancelled"].includes(status),
    status: "failed",
    effect: "Each gets a new run, which reuses its results and goes on from where it stopped.",
    outcome: "The retries are submitted.",
  },
  delete: {
    verb: "Delete",
    role: "admin",
    suits: ended,
    effect: "These runs and their child runs are deleted for good.",
    outcome: "The deletions are stored. The runs leave the list as a router reads them.",
  },
};

/** With no filter there are none, as the server would refuse to act on every run. */
export function bulkButtons(route, runs) {
  if (!runs?.length || !Object.keys(filtersOf(route)).length) return null;
  const buttons = Object.entries(ACTIONS)
    .filter(([, { role, suits }]) => may(role) && (!route.status || suits(route.status)))
    .map(([name, { verb }]) =>
      h("button", { key: name, onclick: () => propose(name, route, runs) }, `${verb}…`),
    );
  return buttons.length > 0 && h("div.bulk", h("span.soft", "All runs that match:"), buttons);
}

async function propose(name, route, listed) {
  const { verb, status } = ACTIONS[name];
  const goals = new Map(listed.map((run) => [run.run_id, run.goal]));
  const body = h("div.outcome", h("p.soft", "Finding the runs…"));
  const scope = fields(...described(route, route.status || status));
  const element = dialog(`${verb} the runs that match`, () => h("div.batch", scope, body));
  const send = (more) => post(`v1/bulk/${name}`, { ...filtersOf(route), ...more });
  const act = async (only, more) => {
    const result = await send({ only, ...more }).catch(withAdvice);
    refresh();
    if (!element.open)
      return notify(result.failed.length ? "failed" : "succeeded", `${verb}: ${tally(result)}.`);
    show(
      body,
      report(name, result, goals, () => element.close()),
    );
    body.querySelector("button").focus();
  };
  try {
    const preview = await send({ dry_run: true });
    body.replaceChildren(confirmation(name, preview, goals, act));
  } catch (error) {
    show(body, problem("Nothing was changed", error.message));
  }
}

function withAdvice(error) {
  if (mayHaveActed(error) || error.code === "overloaded")
    error.message += " Some of the runs may have been acted on. Sending this again is safe.";
  throw error;
}

function confirmation(name, { done, skipped, failed }, goals, act) {
  const { verb, effect } = ACTIONS[name];
  const groups = [
    group(`Would ${name}`, done, goals, true),
    group("Would skip", skipped, goals, !done.length),
    group("Cannot be done", failed, goals, true),
  ];
  if (!done.length)
    return h("div.groups", h("p", `There is no run to ${name} among those that match.`), groups);
  const reason = h("input", { type: "text" });
  const only = done.map((item) => item.run_id);
  const signed = () =>
    ({ retry: {}, delete: { by: signer() }, cancel: { by: signer(), reason: reason.value } })[name];
  return form(
    `${verb} ${counted(only.length, "run")}`,
    () => act(only, signed()),
    [h("div.groups", h("p", effect), groups), name === "cancel" && reasonField(reason)],
    h(name === "retry" ? "button.primary" : "button.danger", `${verb} ${counted(only.length, "run")}`),
  );
}

const tally = ({ done, skipped, failed }) =>
  `${number(done.length)} done, ${number(skipped.length)} skipped, ${number(failed.length)} failed`;

const report = (name, result, goals, close) =>
  h(
    "div.groups",
    h("strong", { role: "status" }, tally(result)),
    result.done.length > 0 && h("p", ACTIONS[name].outcome),
    group("Failed", result.failed, goals, true),
    group("Skipped", result.skipped, goals, true),
    group("Done", result.done, goals, name === "retry", true),
    h("p", h("button", { onclick: close }, "Close")),
  );

/** In a dry run, `retried_as` names a run that does not exist yet. */
function group(title, items, goals, open, hasRetries = false) {
  const line = ({ run_id: id, retried_as: retry, note }) =>
    h(
      "li",
      h("p", runLink(id), " ", h("span.soft", goals.get(id))),
      hasRetries && retry && h("small", "Retried as ", runLink(retry)),
      note && h("small", note),
    );
  const summary = h("summary", `${title}: ${counted(items.length, "run")}`);
  return items.length > 0 && h("details", { open }, summary, h("ul", items.map(line)));
}
