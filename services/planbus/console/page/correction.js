// Corrects the arguments of a call before it is approved. Only those that the approver ticks can change.

import { h, show } from "./dom.js";
import { STARS, exactJson, isObject, isSame } from "./json.js";
import { resolved, swappable } from "./schemaform.js";
import { code } from "./values.js";

/** Each argument of `after`, beside its value in `before`. */
export const changes = (before, after) =>
  h(
    "dl.named.changes",
    Object.entries(after).map(([name, value]) => [
      h("dt", name),
      h(
        "dd",
        Object.hasOwn(before, name) ? h("del", code(before[name])) : h("span.soft", "its default"),
        h("span.soft", " → "),
        h("ins", code(value)),
      ),
    ]),
  );

const isNested = (value) => isObject(value) || Array.isArray(value);

/** Whether an object that is still there has lost a member that was shown as stars. */
const dropsSecret = (before, after) =>
  isNested(before) &&
  isNested(after) &&
  Object.entries(before).some(([key, value]) =>
    value === STARS ? isObject(after) && !Object.hasOwn(after, key) : dropsSecret(value, after[key]),
  );

function starred(value, secrets) {
  if (Array.isArray(value)) return value.map((each) => starred(each, secrets));
  if (!isObject(value)) return secrets.includes(value) ? STARS : value;
  return Object.fromEntries(Object.entries(value).map(([key, each]) => [key, starred(each, secrets)]));
}

/** `read` gives the new value, or undefined if the argument stays as it is. */
function argument(name, args, member, root, isHidden) {
  const before = Object.hasOwn(args, name) ? args[name] : undefined;
  const input = swappable({ ...member, title: undefined, default: before }, root, `New value of ${name}`);
  const body = h("fieldset.members", { hidden: true, disabled: true }, input.element);
  const onchange = ({ target }) => (body.hidden = body.disabled = !target.checked);
  const read = () => {
    const value = body.disabled ? undefined : input.read();
    if (value === undefined) return undefined;
    if (isHidden && (exactJson(value).includes(STARS) || dropsSecret(before, value)))
      throw new Error(
        `${name} holds a secret that this page does not have. Type the secret in place of ${STARS}, or leave ${name} as it is.`,
      );
    return isSame(value, before) ? undefined : value;
  };
  const tick = h("label.tick", h("input", { type: "checkbox", onchange }), "Change ", h("code", name));
  return { name, read, element: h("fieldset", tick, body) };
}

/**
 * Gives `{element, read}`. `read` gives the changed arguments, or undefined for none, and throws if one is
 * wrong. `load` fetches the question's state, which has the tool's schema.
 */
export function correction(args, load) {
  let members = [];
  const read = () => {
    const changed = members
      .map((each) => [each.name, each.read()])
      .filter(([, value]) => value !== undefined);
    return changed.length ? Object.fromEntries(changed) : undefined;
  };
  const preview = h("div.part");
  const drawPreview = () => {
    const secrets = [...element.querySelectorAll("[type=password]")]
      .map((each) => each.value)
      .filter(Boolean);
    try {
      const changed = read();
      show(preview, changed && [h("h3", "What changes"), changes(args, starred(changed, secrets))]);
    } catch (error) {
      show(preview, h("p.soft", error.message));
    }
  };
  const open = async () => {
    const { args_schema: root, hidden } = await load();
    if (members.length) return;
    const properties = new Map(Object.entries(resolved(root, root).properties ?? {}));
    members = [...new Set([...Object.keys(args), ...properties.keys()])].map((name) =>
      argument(name, args, properties.get(name), root, hidden.includes(name)),
    );
    const list = members.length ? members.map((each) => each.element) : [h("p.soft", "The tool takes none.")];
    element.replaceChildren(h("h3", "Correct the arguments"), ...list, preview);
    element.querySelector("input")?.focus();
  };
  const element = h(
    "div.correction",
    { oninput: drawPreview, onchange: drawPreview, onclick: drawPreview },
    h("button.link", { type: "button", onclick: open }, "Correct the arguments…"),
  );
  return { element, read };
}
