// Controls drawn from a JSON Schema. The server checks the answer, so these only have to help.

import { optional } from "./dialog.js";
import { h, show } from "./dom.js";
import { exactJson, isObject, isSame, parse, typed } from "./json.js";

const MAX_DEPTH = 5;
const MAX_RADIOS = 6;
const INPUT_TYPES = new Map([
  ["password", "password"],
  ["date", "date"],
  ["email", "email"],
]);
let serial = 0;

/** Resolves references, and unwraps "this or null". */
export function resolved(schema, root, room = 10) {
  if (!isObject(schema) || room === 0) return {};
  const { $ref, anyOf, ...rest } = schema;
  if (typeof $ref === "string" && $ref.startsWith("#")) {
    const names = $ref
      .split("/")
      .slice(1)
      .map((name) => name.replaceAll("~1", "/").replaceAll("~0", "~"));
    return {
      ...resolved(
        names.reduce((part, name) => part?.[name], root),
        root,
        room - 1,
      ),
      ...rest,
    };
  }
  const options = [anyOf ?? []].flat().filter((option) => option?.type !== "null");
  if (options.length === 1)
    return { ...resolved(options[0], root, room - 1), ...rest, nullable: anyOf.length > 1 };
  const types = [schema.type].flat().filter((type) => type !== "null");
  return {
    ...schema,
    type: types.length === 1 ? types[0] : undefined,
    nullable: [schema.type].flat().includes("null"),
  };
}

function optionsOf(schema) {
  const label = (value) => (typeof value === "string" && value.trim() ? value : exactJson(value));
  const listed = schema.oneOf ?? schema.anyOf;
  if (Array.isArray(schema.enum)) return schema.enum.map((value) => [value, label(value)]);
  if ("const" in schema) return [[schema.const, label(schema.const)]];
  if (listed?.every?.((each) => isObject(each) && "const" in each)) {
    return listed.map((each) => [each.const, String(each.title ?? label(each.const))]);
  }
  return schema.type === "boolean"
    ? [
        [true, "Yes"],
        [false, "No"],
      ]
    : null;
}

// A schema has stars in place of a secret default, which must not be sent as if they were the value.
const isSecret = (schema) => schema.writeOnly === true || schema.format === "password";

/**
 * Gives `{element, read}`. `read` gives what the control shows, and throws if that is wrong. A control starts
 * with its default, so it gives undefined only where leaving it out brings no default back.
 */
export function control(given, root, name, required, depth = 0) {
  const schema = resolved(given, root);
  const preset = schema.default !== undefined && !isSecret(schema);
  const always = required || (preset && (schema.default !== null || schema.nullable));
  const about = {
    title: String(schema.title ?? name),
    required: always && !schema.nullable,
    schema,
    root,
    depth,
  };
  const options = optionsOf(schema);
  // A radio button cannot be unticked.
  if (options && always && schema.nullable && !options.some(([value]) => value === null))
    options.push([null, "None"]);
  let made;
  if (options?.length > MAX_RADIOS) made = menu(about, options);
  else if (options) made = ticks(about, always ? options : [...options, [undefined, "Not given"]]);
  else if (depth >= MAX_DEPTH) made = anything(about);
  else if (schema.type === "string") made = text(about);
  else if (schema.type === "integer" || schema.type === "number") made = amount(about);
  else if (schema.type === "array" && isObject(schema.items) && !schema.prefixItems) made = list(about);
  else if (isObject(schema.properties)) made = record(about);
  else made = anything(about);
  const read = () => {
    const value = made.read();
    return value === undefined && always && schema.nullable ? null : value;
  };
  return { element: made.element, read };
}

const caption = ({ title, required }) => (required ? title : optional(title));
const hint = ({ schema }, ...more) => {
  const told = [schema.description, ...more].filter(Boolean).join(" ");
  return told && h("small", told);
};
const single = (about, input, ...more) =>
  h("label.field", h("span", caption(about)), input, hint(about, ...more));
const group = (about, ...body) => h("fieldset", h("legend", caption(about)), hint(about), body);

/** With no items it reads as [], unless the list is optional and its default or its bounds mean "absent". */
function orNothing(items, { required, schema }) {
  const absent = schema.minItems > 0 || schema.default === null;
  return items.length || required || !absent ? items : undefined;
}

export function ticks(about, options) {
  const name = `ticks-${serial++}`;
  const preset = options.findIndex(([value]) => isSame(value, about.schema.default));
  const start = preset < 0 ? options.findIndex(([value]) => value === undefined) : preset;
  const inputs = options.map((_, index) =>
    h("input", { type: "radio", name, required: about.required, checked: index === start }),
  );
  return {
    element: group(about, labelledTicks(options, inputs)),
    read: () => options[inputs.findIndex((input) => input.checked)]?.[0],
  };
}

const labelledTicks = (options, inputs) =>
  options.map(([, label], index) => h("label.tick", inputs[index], label));

/** A list of options, in the order of its default and then in the order in which they are ticked. */
function checklist(about, options) {
  let chosen = [about.schema.default ?? []]
    .flat()
    .map((value) => options.find(([each]) => isSame(each, value)))
    .filter(Boolean);
  const order = h("small");
  const drawOrder = () =>
    show(order, chosen.length > 1 && `In this order: ${chosen.map(([, label]) => label).join(", ")}`);
  const inputs = options.map((option) =>
    h("input", {
      type: "checkbox",
      checked: chosen.includes(option),
      onchange: ({ target }) => {
        chosen = target.checked ? [...chosen, option] : chosen.filter((each) => each !== option);
        drawOrder();
      },
    }),
  );
  drawOrder();
  const read = () =>
    orNothing(
      chosen.map(([value]) => value),
      about,
    );
  return { element: group(about, labelledTicks(options, inputs), order), read };
}

function menu(about, options) {
  const listed = options.map(([value, label], index) =>
    h("option", { value: index, selected: isSame(value, about.schema.default) }, label),
  );
  const select = h("select", { required: about.required }, h("option", { value: "" }), listed);
  return {
    element: single(about, select),
    read: () => (select.value ? options[select.value][0] : undefined),
  };
}

function text(about) {
  const { schema, depth } = about;
  const type = schema.writeOnly ? "password" : INPUT_TYPES.get(schema.format);
  const preset = typeof schema.default === "string" && !isSecret(schema) ? schema.default : undefined;
  const input = type
    ? h("input", { type, autocomplete: "off" })
    : h("textarea", { rows: depth ? 1 : 3, class: depth > 0 && "growing" });
  let blank = preset === "" || (preset && !schema.nullable) ? "" : undefined;
  input.required = about.required && blank === undefined;
  input.value = preset ?? "";
  const untouched = input.value;
  const form = [
    schema.pattern && `It must match ${schema.pattern}`,
    !type && schema.format && `Format: ${schema.format}.`,
    isSecret(schema) && schema.default != null && !about.required && "Left empty, it keeps its default.",
  ];
  // An empty field is more often forgotten than meant, so that is offered only once it has been refused.
  const onchange = ({ target }) => ([input.required, blank] = target.checked ? [false, ""] : [true]);
  const offer = h("label.tick", h("input", { type: "checkbox", onchange }), "Leave it empty");
  const element = h("div", single(about, input, ...form));
  if (!(schema.minLength > 0))
    input.addEventListener("invalid", () => input.validity.valueMissing && element.append(offer));
  const read = () => {
    // A text area rewrites carriage returns.
    if (preset && input.value === untouched) return preset;
    // Enter at the end of a field's only line was meant to finish it.
    return (depth ? input.value.replace(/^(.*)\n$/, "$1") : input.value) || blank;
  };
  return { element, read };
}

function amount(about) {
  const { schema } = about;
  const [min, max, value] = [schema.minimum, schema.maximum, schema.default].map(
    (it) => it != null && exactJson(it),
  );
  const step = schema.type === "integer" ? 1 : "any";
  const input = h("input", { type: "number", required: about.required, min, max, step, value });
  const range =
    min && max ? `From ${min} to ${max}.` : (min && `At least ${min}.`) || (max && `At most ${max}.`);
  const read = () =>
    /^-?\d+$/.test(input.value)
      ? parse(String(BigInt(input.value)))
      : input.value
        ? Number(input.value)
        : undefined;
  return { element: single(about, input, range), read };
}

/** The default of a list or an object supplies the defaults of its parts. */
const startingAt = (schema, value) => (value === undefined ? schema : { ...schema, default: value });

function list(about) {
  const options = optionsOf(resolved(about.schema.items, about.root));
  if (options) return checklist(about, options);
  const [items, place] = [new Set(), h("div")];
  const adder = h(
    "button",
    { type: "button", onclick: () => add().querySelector("input, select, textarea")?.focus() },
    "Add an item",
  );
  function add(value) {
    const item = control(startingAt(about.schema.items, value), about.root, "Item", true, about.depth + 1);
    const remove = () => (items.delete(item), line.remove(), adder.focus());
    const line = h("div.item", item.element, h("button", { type: "button", onclick: remove }, "Remove"));
    items.add(item);
    return place.appendChild(line);
  }
  if (Array.isArray(about.schema.default)) about.schema.default.forEach((value) => add(value));
  const read = () =>
    orNothing(
      [...items].map((item) => item.read() ?? null),
      about,
    );
  return { element: group(about, place, adder), read };
}

function record(about) {
  const { schema, root, depth } = about;
  const required = [schema.required ?? []].flat();
  const preset = new Map(isObject(schema.default) ? Object.entries(schema.default) : []);
  const titles = Object.values(schema.properties).map((member) => member?.title);
  const members = Object.entries(schema.properties).map(([name, member]) => {
    // The title of a type, which is behind a reference or is shared, does not say which field this is.
    const own = member?.title && titles.indexOf(member.title) === titles.lastIndexOf(member.title);
    const named = { ...startingAt(member, preset.get(name)), title: own ? member.title : name };
    return [name, control(named, root, name, required.includes(name), depth + 1)];
  });
  const body = h(
    "fieldset.members",
    members.map(([, member]) => member.element),
  );
  const read = () =>
    body.disabled
      ? undefined
      : Object.fromEntries(
          members.map(([name, member]) => [name, member.read()]).filter(([, value]) => value !== undefined),
        );
  if (about.required) return { element: depth ? group(about, body) : h("div", hint(about), body), read };
  // While the object is omitted, its required members must not block the form.
  const toggle = (on) => (body.disabled = body.hidden = !on);
  const checked = isObject(schema.default);
  toggle(checked);
  const include = h(
    "label.tick",
    h("input", { type: "checkbox", checked, onchange: (event) => toggle(event.target.checked) }),
    "Give it",
  );
  return { element: group(about, include, body), read };
}

function anything(about) {
  const input = h("textarea.code", { rows: 3, required: about.required, spellcheck: "false" });
  if (about.schema.default !== undefined && !isSecret(about.schema))
    input.value = exactJson(about.schema.default);
  return {
    element: single(about, input, 'As JSON, so text is in "quotes".'),
    read: () => typed(input.value, about.title),
  };
}

/** The control for a whole value, which can be swapped for JSON where a schema is beyond these controls. */
export function swappable(schema, root, name) {
  const drawn = control(schema, root, name, true);
  const { default: preset, format, writeOnly } = resolved(schema, root);
  const raw = anything({ title: name, required: true, schema: { default: preset, format, writeOnly } });
  const source = root && h("details", h("summary", "Schema"), h("pre", h("code.json", exactJson(root))));
  const place = h("div", drawn.element);
  let current = drawn;
  const onclick = ({ target }) => {
    current = current === drawn ? raw : drawn;
    place.replaceChildren(current.element, ...(current === raw && source ? [source] : []));
    show(target, current === raw ? "Use the form" : "Write JSON instead");
  };
  return {
    element: h("div", place, h("button.link", { type: "button", onclick }, "Write JSON instead")),
    read: () => current.read(),
  };
}
