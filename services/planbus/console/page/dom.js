// Builds elements, and patches the page to match them. Text only ever becomes text nodes.

const SVG = new Set(["svg", "path", "circle"]);
// Characters that reorder text or are invisible. Joiners are allowed: scripts and emoji need them.
const HIDDEN =
  /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufff9-\ufffb\u{e0000}-\u{e007f}]/gu;

export const escaped = (text) =>
  text.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);

export const visible = (text) => text.replaceAll("\r\n", "\n").replace(HIDDEN, escaped);

/** h("a.big", {href, onclick, key, style: {left: "1px"}}, ...children). False and null are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value === false || value == null) continue;
    if (name === "key") element.key = value;
    else if (name === "class") classes.push(value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (name.startsWith("on")) listen(element, name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : name === "title" ? visible(value) : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const child of nodes(children)) element.append(child);
  return element;
}

const nodes = (children) =>
  [children]
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(visible(String(child)))));

function listen(element, type, handler) {
  (element.handlers ??= {})[type] = handler;
  element.addEventListener(type, dispatch);
}

function dispatch(event) {
  this.handlers[event.type]?.(event);
}

/** A part that is made once for its key and then left alone, such as a form that is being filled in. */
export function kept(key, make) {
  return Object.assign(h("div", { key, "data-kept": true }), { make });
}

/** Focus, selection, scrolling and open details all survive, since what is unchanged is not touched. */
export function show(parent, ...children) {
  patchChildren(parent, nodes(children));
  for (const part of parent.querySelectorAll("[data-kept]:empty")) part.append(...nodes(part.make()));
}

const identity = (node) => `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;

function patchChildren(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const placed = wanted.map((node) => {
    const old = spare.get(identity(node))?.shift();
    return old ? patch(old, node) : node;
  });
  for (const left of spare.values()) for (const node of left) node.remove();
  let next = parent.firstChild;
  for (const node of placed) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
  } else if (!old.make) {
    for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (name === "style") old.style.cssText = node.style.cssText;
      else if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    old.handlers = {};
    for (const pair of Object.entries(node.handlers ?? {})) listen(old, ...pair);
    const value = node.matches("input, select") ? node.value : null;
    patchChildren(old, [...node.childNodes]);
    if (value !== null && old !== document.activeElement) old.value = value;
    if (node.type === "checkbox") old.checked = node.checked;
  }
  return old;
}
