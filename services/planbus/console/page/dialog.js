// What stands in front of the page: dialogs, and brief confirmations.

import { h, show } from "./dom.js";

let fading;

export function toast(text) {
  const place = document.getElementById("toast");
  show(place, h("p", text));
  clearTimeout(fading);
  fading = setTimeout(() => show(place), 4000);
}

/** `make` is given the function that closes it. The browser keeps focus inside, and returns it after. */
export function dialog(title, make) {
  const element = h("dialog", { "aria-labelledby": "dialog-title", onclose: () => element.remove() });
  const close = () => element.close();
  const heading = h("h2", { id: "dialog-title", tabindex: -1 }, title);
  element.append(
    h("header", heading, h("button.bare", { "aria-label": "Close", onclick: close }, "✕")),
    make(close),
  );
  document.body.append(element);
  element.showModal();
  return element;
}

export const labelled = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

/** A form that is sent once at a time, and keeps what was typed when `act` throws. It is given the button's value. */
export function form(act, body, buttons) {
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
      show(refusal, error.message);
    } finally {
      element.ariaBusy = busy = false;
    }
  };
  const onkeydown = (event) => {
    const only = element.querySelectorAll("footer button");
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && only.length === 1)
      element.requestSubmit(only[0]);
  };
  const element = h("form", { onsubmit, onkeydown }, body, refusal, h("footer", buttons));
  return element;
}
