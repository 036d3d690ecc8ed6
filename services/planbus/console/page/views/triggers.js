// Run triggers: what each fires on, how far it has got, and pausing, resuming, firing and removing it.

import { get, may, mayHaveActed, newId, post, remove, signer } from "../api.js";
import { confirm, labelled, notify, toast } from "../dialog.js";
import { h } from "../dom.js";
import { counted, now } from "../format.js";
import { typed } from "../json.js";
import { empty, fields, filter, moment, offsetOf, pager, problem, runLink, status, time } from "../parts.js";

const PAGE_SIZE = 50;
const OVERDUE_SECONDS = 10;
const STATUSES = {
  active: ["succeeded"],
  paused: ["waiting"],
  broken: ["failed"],
  new: ["pending", "No router has set it up yet."],
  undeclared: ["cancelled", "No app declares it any more. Its place is kept for an hour."],
};

export const title = () => "Triggers";
export const pause = () => 3000;
export const load = () => get("v1/triggers");

const keyOf = (trigger) => `${trigger.app}:${trigger.name}`;
const pathOf = (trigger) => `v1/triggers/${encodeURIComponent(keyOf(trigger))}`;

export function draw({ triggers }, route) {
  const sought = (route.find ?? "").trim().toLowerCase();
  const found = triggers.filter((each) => keyOf(each).toLowerCase().includes(sought));
  const offset = offsetOf(route.offset);
  const hint = ["Serve an app that has ", h("code", "app.trigger(…)"), "."];
  return [
    h("div.toolbar", h("h1", "Triggers"), filter(route, "find", "Filter by trigger or app", { offset: "" })),
    found.length
      ? found.slice(offset, offset + PAGE_SIZE).map(panel)
      : h("div.card", sought ? empty("No trigger matches") : empty("There are no triggers", hint)),
    pager("offset", offset, PAGE_SIZE, found.length),
  ];
}

function sourceOf({ cron, zone = "UTC", fact, subject }) {
  if (cron) return ["the schedule ", h("code", cron), ` in ${zone}`];
  return fact ? ["a change of the fact ", h("code", fact)] : ["a message on ", h("code", subject)];
}

function panel(trigger) {
  const { source, last, next_at: next, skips } = trigger;
  const [look, meaning] = STATUSES[trigger.status];
  const skip = ({ at, reason }) => h("li", h("span.soft", time(at), ": "), reason);
  return h(
    "article.card.panel",
    { key: keyOf(trigger), "aria-label": keyOf(trigger) },
    h(
      "header.toolbar",
      h("h2.id", keyOf(trigger)),
      status(look, trigger.status),
      may("admin") && actions(trigger),
    ),
    meaning && h("p.soft", meaning),
    trigger.problem && problem("It cannot fire", trigger.problem),
    fields(
      ["Fires on", source && sourceOf(source)],
      ["Paused by", trigger.paused_by],
      ["Last", last ? [moment(last.at), ", run ", runLink(last.run_id)] : "It has not fired"],
      ["Next", next && [moment(next), next < now() - OVERDUE_SECONDS && h("strong.fault", " overdue")]],
      ["Last skip", skips.length > 0 && h("ul", skip(skips.at(-1)))],
    ),
    skips.length > 1 &&
      h(
        "details",
        h("summary", counted(skips.length - 1, "earlier skip")),
        h("ul.part", skips.slice(0, -1).reverse().map(skip)),
      ),
  );
}

function actions(trigger) {
  const button = (label, act) => h("button", { key: label, onclick: () => act(trigger) }, `${label}…`);
  const isSetUp = ["active", "paused"].includes(trigger.status);
  return h(
    "div.actions",
    trigger.paused_by ? button("Resume", resume) : isSetUp && button("Pause", pauseIt),
    isSetUp && button("Fire", fire),
    button("Remove", removeIt),
  );
}

function change(trigger, [verb, done], body, act, look = "primary") {
  const key = keyOf(trigger);
  confirm(`${verb} ${key}`, body, h(`button.${look}`, verb), act, () => toast(`${done} ${key}.`));
}

function pauseIt(trigger) {
  const effect = trigger.source.cron
    ? "The times that pass until you resume it are skipped."
    : "What comes meanwhile waits, and fires when you resume it.";
  change(trigger, ["Pause", "Paused"], h("p", effect), () =>
    post(`${pathOf(trigger)}/pause`, { by: signer() }),
  );
}

function resume(trigger) {
  const discard = h("input", { type: "checkbox" });
  const body = trigger.source?.cron
    ? h("p", "It fires again from its next time on.")
    : [h("p", "What came while it was paused fires now."), h("label.tick", discard, "Discard that instead")];
  change(trigger, ["Resume", "Resumed"], body, () =>
    post(`${pathOf(trigger)}/resume`, { discard: discard.checked }),
  );
}

// By trigger, the firing whose reply has not come. The same values keep its id, and so start no second run.
const unconfirmed = new Map();
const UNCONFIRMED = "The run may have started. Firing again with the same values starts no second one.";

function fire(trigger) {
  const { fact, subject } = trigger.source;
  const field = fact
    ? h("input", { type: "text", required: true, autofocus: true, placeholder: fact })
    : h("textarea.code", { rows: 3, required: true, autofocus: true, spellcheck: "false" });
  const key = keyOf(trigger);
  field.value = unconfirmed.get(key)?.text ?? "";
  const body = [
    h("p", "This starts a run now, whatever the trigger's condition, overlap and pause."),
    unconfirmed.has(key) && problem("The last firing from this page got no reply", UNCONFIRMED),
    fact && labelled("Key", field, "The run gets this fact as it is now."),
    subject && labelled("Data", field, "The message's data, as JSON."),
  ];
  const send = async () => {
    const [text, earlier] = [field.value, unconfirmed.get(key)];
    const cause = fact ? { key: text.trim() } : subject ? { data: typed(text, "The data") } : {};
    const id = earlier?.text === text ? earlier.id : newId();
    unconfirmed.set(key, { text, id });
    try {
      const fired = await post(`${pathOf(trigger)}/fire`, { ...cause, id });
      unconfirmed.delete(key);
      return fired;
    } catch (error) {
      if (mayHaveActed(error)) error.message += ` ${UNCONFIRMED}`;
      else if (earlier) unconfirmed.set(key, earlier);
      else unconfirmed.delete(key);
      throw error;
    }
  };
  confirm(`Fire ${key}`, body, h("button.primary", "Fire"), send, ({ run_id: run }) =>
    notify("succeeded", "Run ", runLink(run), " has started."),
  );
}

function removeIt(trigger) {
  const effect =
    "This forgets the trigger, how far it has got, and the messages that only it waited for. Its runs stay. " +
    "It is refused while a running service declares the trigger.";
  change(trigger, ["Remove", "Removed"], h("p", effect), () => remove(pathOf(trigger)), "danger");
}
