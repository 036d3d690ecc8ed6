// The dialogs that cancel, retry and delete one run.

import { get, post, remove, runPath, signer } from "../api.js";
import { confirm, notify, reasonField, toast } from "../dialog.js";
import { h } from "../dom.js";
import { sleep } from "../live.js";
import { runLink } from "../parts.js";
import { go } from "../route.js";
import { ended } from "../format.js";

const [LOOKS, PAUSE_MS] = [10, 200];

export function cancelRun({ run_id: id }) {
  const reason = h("input", { type: "text", autofocus: true });
  const effect =
    "No further step starts, and finished steps that have an undo are undone. A call that is under way may still take effect.";
  confirm(
    `Cancel run ${id}`,
    [h("p", effect), reasonField(reason)],
    h("button.danger", "Cancel the run"),
    () => post(`${runPath(id)}/cancel`, { reason: reason.value, by: signer() }),
    async () => tellOutcome(id, await stopped(id)),
  );
}

/** A cancel is only a message, which the run's end may overtake. Null if the run has yet to show which won. */
async function stopped(id) {
  for (let look = 0; look < LOOKS; look++) {
    const run = await get(runPath(id, "page")).catch(() => null);
    if (!run || run.stopping || ended(run.status)) return run;
    await sleep(PAUSE_MS);
  }
  return null;
}

function tellOutcome(id, run) {
  const say = (text) => notify("waiting", "Run ", runLink(id), text);
  if (!run)
    say(
      " is not known to have stopped yet. The cancellation is stored, and applies unless the run ends first.",
    );
  else if (!run.error) say(" had already succeeded, so nothing was cancelled or undone.");
  else if (run.error.code !== "cancelled") say(` had already failed, with ${run.error.code}.`);
  else toast(`Run ${id} ${run.stopping ? "is stopping" : "is cancelled"}.`);
}

export const retryRun = ({ run_id: id }) =>
  confirm(
    `Retry run ${id}`,
    h(
      "p",
      "A new run reuses the finished results and does the rest. A side effect that it would repeat needs a new approval.",
    ),
    h("button.primary", "Retry the run"),
    () => post(`${runPath(id)}/retry`),
    ({ retried_as: retry }, open) =>
      open ? go("run", { id: retry }) : notify("succeeded", "Run ", runLink(retry), " has started."),
  );

export const deleteRun = ({ run_id: id }) =>
  confirm(
    `Delete run ${id}`,
    h("p", "Its log, its own keys and its child runs are removed for good. Nothing that it did is undone."),
    h("button.danger", "Delete the run"),
    () => remove(runPath(id), { by: signer() }),
    (_, open) => {
      toast(`The deletion of run ${id} is stored.`);
      if (open) go("runs");
    },
  );
