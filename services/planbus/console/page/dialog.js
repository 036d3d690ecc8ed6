// Dialogs, their forms, and messages.

import { h, show } from "./dom.js";
import { refresh } from "./route.js";

const [DOUBLE_TAP_MS, DOUBLE_TAP_PX] = [800, 24];
let fading;

export function toast(text) {
  const place = document.getElementById("toast");
  show(place, h("p", text));
  clearTimeout(fading);
  fading = setTimeout(() => show(place), 4000);
}

/** For a reply that arrives after the user has left the view. It stays until it is dismissed. */
export function notify(tone, ...text) {
  const dismiss = h("button.bare", { "aria-label": "Dismiss", onclick: () => message.remove() }, "✕");
  const message = h("div", { class: `is-${tone}` }, h("p", text), dismiss);
  document.getElementById("lasting").append(message);
}

/**
 * `make` is given the function that closes it. The browser keeps focus inside, and returns it after.
 * Once a field is edited, Esc and ✕ ask before they close it, unless the caller `keepsEdits` for next time.
 */
export function dialog(title, make, { keepsEdits = false } = {}) {
  let edited, focused;
  const close = () => element.close();
  const warning = h("div.discard");
  const stay = () => (show(warning), focused.focus());
  const leave = (event) => {
    event.preventDefault();
    if (keepsEdits || !edited?.isConnected || edited.ariaBusy === "true") return close();
    if (warning.hasChildNodes()) return stay();
    focused = document.activeElement;
    show(
      warning,
      h("strong", { role: "alert" }, "Discard your changes?"),
      h("button", { onclick: stay }, "Keep editing"),
      h("button.danger", { onclick: close }, "Discard"),
    );
    warning.querySelector("button").focus();
  };
  const element = h("dialog", {
    "aria-labelledby": "dialog-title",
    onclose: () => element.remove(),
    oninput: ({ target }) => (edited = target.closest("form") ?? edited),
    // A file picker's cancel bubbles.
    oncancel: (event) => event.target === element && leave(event),
    // A browser lets a page refuse only the first of two cancels in a row, so the key must not become one.
    onkeydown: (event) => event.key === "Escape" && !event.isComposing && leave(event),
  });
  const heading = h("h2", { id: "dialog-title", tabindex: -1 }, title);
  element.append(
    h("header", heading, h("button.bare", { "aria-label": "Close", onclick: leave }, "✕")),
    warning,
    make(close),
  );
  document.body.append(element);
  element.showModal();
  return element;
}

export const labelled = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

export const optional = (label) => [label, h("span.soft", " (optional)")];

export const reasonField = (input) => labelled(optional("Reason"), input);

/** Whether there is just one thing to fill in and one button, so that Enter can only mean "send". */
function isSimple(element) {
  const controls = [...element.querySelectorAll(":is(input, select, textarea, button:not(.link)):enabled")];
  return new Set(controls.map((each) => (each.type === "radio" ? each.name : each))).size === 2;
}

let [previous, latest] = [];
addEventListener("click", (event) => event.detail && ([previous, latest] = [latest, event]), true);

/** Whether a click is the second of a double click or tap. Not every browser counts taps. */
function isSecond(event, element) {
  if (event.detail !== 1) return event.detail > 1;
  return (
    previous &&
    !element.contains(previous.target) &&
    event.timeStamp - previous.timeStamp < DOUBLE_TAP_MS &&
    Math.hypot(event.clientX - previous.clientX, event.clientY - previous.clientY) < DOUBLE_TAP_PX
  );
}

/**
 * A form with one submission at a time, which keeps its input when `act` throws. `act` is given the button's
 * value. `what` names the action in an error that arrives after the form has closed.
 */
export function form(what, act, body, buttons) {
  const refusal = h("p.refusal", { role: "alert" });
  let busy = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (busy) return;
    element.ariaBusy = busy = true;
    show(refusal);
    try {
      await act(event.submitter?.value);
    } catch (error) {
      if (element.isConnected) show(refusal, error.message);
      else notify("failed", h("strong", `${what}: `), error.message);
      refusal.scrollIntoView({ block: "nearest" });
    } finally {
      element.ariaBusy = busy = false;
    }
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    const { target } = event;
    const senders = element.querySelectorAll("footer button:not([type=button])");
    // A key that is still held down was pressed for whatever opened this form.
    if (event.repeat && !target.matches("textarea")) event.preventDefault();
    else if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      if (senders.length === 1 && !event.repeat) element.requestSubmit(senders[0]);
    } else if (target.matches("input, select") && !isSimple(element)) event.preventDefault();
  };
  // Likewise, the second click of a double click was meant for whatever opened this form.
  const onclick = (event) => isSecond(event, element) && event.preventDefault();
  const element = h("form", { onsubmit, onkeydown }, body, refusal, h("footer", { onclick }, buttons));
  return element;
}

/**
 * Asks before `act` makes a request. A late reply must not navigate, so `after` is given the reply and whether
 * the dialog was still open.
 */
export function confirm(what, body, button, act, after) {
  const send = async () => {
    const [reply, wasOpen] = [await act(), element.open];
    element.close();
    refresh();
    after(reply, wasOpen);
  };
  const element = dialog(`${what}?`, () => form(what, send, body, button));
}
