// The plan as a graph. A step with any number of items is one node.

import { h } from "../dom.js";
import { refresh, replace } from "../route.js";
import { Graph, layout } from "../vendor/dagre/dagre.esm.js";
import { action, bar, conditions, lookOf, reason, remarks, stateIcon, words } from "./states.js";

const [WIDTH, HEIGHT, MARGIN, WIDEST] = [208, 52, 20, 1200];
// Beyond these, laying out is slow, and nobody could read the result.
const [MAX_NODES, MAX_EDGES] = [200, 400];
// At this width or less, the panel is below the graph.
const NARROW = 860;
const ZOOMS = [0.25, 0.4, 0.55, 0.7, 0.85, 1, 1.25];
const needs = (node) => node.needs ?? [];
// The states that the icon and the colour alone do not tell apart from others.
const SPELT_OUT = ["queued", "dispatched", "held", "skipped", "undoing", "undo_failed"];
let last = { shape: "" };
let zoomed = {};

/** The edges, without those that others imply. A step's panel lists all of its dependencies. */
function links(nodes) {
  const steps = new Map(nodes.map((node) => [node.step, node]));
  const direct = (step) => needs(steps.get(step)).filter((from) => steps.has(from));
  const known = new Map();
  const above = (step) => {
    if (!known.has(step)) {
      known.set(step, new Set());
      for (const from of direct(step)) for (const each of [from, ...above(from)]) known.get(step).add(each);
    }
    return known.get(step);
  };
  return nodes.flatMap(({ step }) => {
    const all = direct(step);
    return all.filter((from) => !all.some((other) => above(other).has(from))).map((from) => [from, step]);
  });
}

export const drawable = (nodes) => nodes.length <= MAX_NODES && links(nodes).length <= MAX_EDGES;

/** Only a change of shape moves anything. Steps go downwards, unless too many would stand side by side. */
function placed(nodes) {
  const shape = JSON.stringify(nodes.map((node) => [node.step, needs(node)]));
  if (shape === last.shape) return last;
  const downwards = laidOut(nodes, false);
  const wide = downwards.width > WIDEST && downwards.width > downwards.height;
  return (last = { ...(wide ? laidOut(nodes, true) : downwards), shape });
}

/** Places are `along` the order of steps and `across` it, and only then turned into x and y. */
function laidOut(nodes, sideways) {
  const turned = (across, along) => (sideways ? [along, across] : [across, along]);
  const [breadth, length] = turned(WIDTH, HEIGHT);
  const gaps = sideways ? { nodesep: 12, ranksep: 56 } : { nodesep: 22, ranksep: 42 };
  const graph = new Graph().setGraph({ ...gaps, edgesep: 14, marginx: MARGIN, marginy: MARGIN });
  // Nodes are keyed by number, since a step's id is untrusted text.
  const index = new Map(nodes.map((node, at) => [node.step, `n${at}`]));
  const pairs = links(nodes);
  for (const name of index.values()) graph.setNode(name, { width: breadth, height: length });
  for (const [from, to] of pairs) graph.setEdge(index.get(from), index.get(to), {});
  layout(graph);
  const place = ({ x, y }, step) => ({ across: x, along: y, centre: turned(x, y), step });
  const boxes = new Map([...index].map(([step, name]) => [step, place(graph.node(name), step)]));
  const edges = pairs.map(([from, to]) => {
    // Of the points between the ends, every second one is in a rank of boxes.
    const passes = graph
      .edge(index.get(from), index.get(to))
      .points.slice(1, -1)
      .filter((_, at) => at % 2);
    return {
      from,
      to,
      path: curve([boxes.get(from), ...passes.map(place), boxes.get(to)], length / 2, turned),
    };
  });
  const [width, height] = turned(graph.graph().width, graph.graph().height);
  return { boxes, edges, width, height, sideways };
}

/** It bends only in the gaps, and goes straight past each rank of boxes between its ends. */
function curve([from, ...stops], half, turned) {
  let [across, along] = [from.across, from.along + half];
  let path = `M${turned(across, along)}`;
  for (const stop of stops) {
    const [enters, leaves] =
      stop === stops.at(-1)
        ? [stop.along - half - 6, stop.along - half - 1]
        : [stop.along - half, stop.along + half];
    const middle = (along + enters) / 2;
    path += `C${turned(across, middle)} ${turned(stop.across, middle)} ${turned(stop.across, enters)}L${turned(stop.across, leaves)}`;
    [across, along] = [stop.across, leaves];
  }
  return `${path}m${turned(-3.5, -4.5)}l${turned(3.5, 4.5)}l${turned(3.5, -4.5)}`;
}

function neighbour({ boxes, edges, sideways }, step, key) {
  const at = boxes.get(step);
  const sign = key === "ArrowDown" || key === "ArrowRight" ? 1 : -1;
  const gap = (box, axis) => Math.abs(box[axis] - at[axis]);
  const nearest = (options) =>
    options.toSorted((a, b) => gap(a, "along") - gap(b, "along") || gap(a, "across") - gap(b, "across"))[0];
  const all = [...boxes.values()];
  if ((key === "ArrowUp" || key === "ArrowDown") === sideways) {
    return nearest(all.filter((box) => box.along === at.along && (box.across - at.across) * sign > 0));
  }
  const beyond = all.filter((box) => (box.along - at.along) * sign > 0);
  const { along } = nearest(beyond) ?? {};
  const rank = beyond.filter((box) => box.along === along);
  const joined = (box) =>
    edges.some(({ from, to }) =>
      sign > 0 ? from === step && to === box.step : to === step && from === box.step,
    );
  return nearest(rank.filter(joined)) ?? nearest(rank);
}

const viewport = () => document.querySelector(".graph");

function fitting(plan, least) {
  const { clientWidth, clientHeight } = viewport() ?? {
    clientWidth: innerWidth - (innerWidth > NARROW ? 480 : 26),
    clientHeight: innerHeight - 290,
  };
  const whole = Math.min(1, (clientWidth - 4) / plan.width, (clientHeight - 4) / plan.height);
  return Math.max(least, whole);
}

export function graph({ run_id: run, nodes }, selected, linkTo) {
  const plan = placed(nodes);
  if (zoomed.run !== run) zoomed = { run };
  const zoom = zoomed.level ?? fitting(plan, 0.8);
  const statuses = new Map(nodes.map((node) => [node.step, node.status]));
  const urgent = [
    "unknown",
    "waiting",
    "failed",
    "undo_failed",
    "held",
    "undoing",
    "running",
    "dispatched",
  ].map((name) => nodes.find((node) => node.status === name));
  const entry = statuses.has(selected) ? selected : (urgent.find(Boolean) ?? nodes[0]).step;
  const onkeydown = (event) => {
    const from = event.target.closest(".node")?.key;
    if (from === undefined || !event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    event.preventDefault();
    const step = (from === selected && neighbour(plan, from, event.key)?.step) || from;
    [...viewport().querySelectorAll(".node")].find((node) => node.key === step).focus();
    replace(linkTo(step));
  };
  const edge = ({ from, to, path }) =>
    h("path", {
      d: path,
      class: [from, to].includes(selected) ? "chosen" : statuses.get(to) === "pending" ? "ahead" : "",
    });
  const zoomer = (label, key, text, to) =>
    h(
      "button",
      {
        "aria-label": label,
        title: `${label} (${key})`,
        "data-key": key,
        onclick: () => ((zoomed.level = to()), refresh()),
      },
      text,
    );
  return h(
    "div.stage",
    h(
      "div.graph",
      {
        role: "group",
        "aria-label": "The plan. Arrow keys move between steps.",
        onkeydown,
        onpointermove: pan,
      },
      h(
        "div.sheet",
        { style: { width: `${plan.width}px`, height: `${plan.height}px`, zoom } },
        h(
          "svg.edges",
          { width: plan.width, height: plan.height, "aria-hidden": "true" },
          plan.edges.map(edge),
        ),
        nodes.map((node) =>
          box(
            node,
            plan.boxes.get(node.step),
            linkTo(node.step),
            node.step === selected,
            node.step === entry,
          ),
        ),
      ),
    ),
    h(
      "div.zoom",
      zoomer("Zoom out", "-", "−", () => ZOOMS.findLast((level) => level < zoom) ?? zoom),
      zoomer("Fit", "0", "Fit", () => fitting(plan, 0.1)),
      zoomer("Zoom in", "+", "+", () => ZOOMS.find((level) => level > zoom) ?? zoom),
    ),
  );
}

function pan(event) {
  if (event.buttons === 1 && event.pointerType === "mouse" && !event.target.closest(".node")) {
    event.currentTarget.scrollBy(-event.movementX, -event.movementY);
  }
}

function box(node, { centre: [x, y] }, href, selected, entry) {
  const style = {
    left: `${x - WIDTH / 2}px`,
    top: `${y - HEIGHT / 2}px`,
    width: `${WIDTH}px`,
    height: `${HEIGHT}px`,
  };
  const notes = remarks(node);
  const state = SPELT_OUT.includes(node.status) && words(node.status);
  return h(
    "a.node",
    {
      key: node.step,
      href,
      style,
      class: `is-${lookOf(node.status)}${node.items ? " many" : ""}${node.retired ? " retired" : ""}`,
      tabindex: entry ? 0 : -1,
      title: [node.step, node.why, action(node), conditions(node), reason(node)].filter(Boolean).join("\n"),
      "data-row": "follow",
      "aria-current": selected && "true",
      "aria-label": [node.step, words(node.status), ...notes].join(", "),
    },
    stateIcon(node.status),
    h("strong", node.step),
    h("span.note", notes[0]),
    h("span.tool", node.progress?.message || action(node)),
    node.when && h("span.when", "when"),
    state && h("span.state", state),
    bar(node),
  );
}

/** Scrolls to the chosen step, or else to the one that most needs attention. */
export function reveal() {
  viewport()?.querySelector('.node[tabindex="0"]')?.scrollIntoView({ block: "nearest", inline: "nearest" });
}
