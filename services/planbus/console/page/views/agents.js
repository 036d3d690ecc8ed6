// The live agents, the tools, and the backlog of each.

import { get, may } from "../api.js";
import { h } from "../dom.js";
import { effect, empty, fields, filter, row, section, status, table, tag } from "../parts.js";
import { pauseButton, pauseList } from "../pauses.js";
import { changed } from "../route.js";
import { block } from "../values.js";
import { counted, duration, number } from "../format.js";

const ROLES = {
  "@planner": "Makes the app's plans.",
  "@check": "Checks the app's plans.",
  "@fill": "Fills arguments with a model.",
  "@rule": "Settles disputes.",
};
const TONES = { router: "router", "guest-router": "router", planner: "planner", executor: "executor" };

export const title = () => "Agents";
export const pause = () => 2000;
// On a narrow screen the panel is above the list, and may be out of sight.
export const drawn = (route) =>
  route.pool && document.querySelector(".panel.chosen > header")?.scrollIntoView({ block: "nearest" });

export async function load() {
  const [stats, { tools }, { pauses }] = await Promise.all([
    get("v1/agents"),
    get("v1/tools"),
    get("v1/pauses"),
  ]);
  return { ...stats, pauses, tools: new Map(tools.map((tool) => [`${tool.app}:${tool.name}`, tool])) };
}

const stuck = (pool) => pool.waiting > 0 && !pool.alive && !pool.paused;

export function draw({ agents, pools, tools, pauses }, route) {
  const sought = (route.find ?? "").toLowerCase();
  const found = pools
    .filter((pool) => pool.name.toLowerCase().includes(sought))
    .sort((a, b) => stuck(b) - stuck(a));
  const chosen = pools.find((pool) => pool.name === route.pool);
  const amount = (count) => h("td.number", { class: !count && "soft" }, number(count));
  const line = (pool) => {
    const tool = tools.get(pool.name);
    const about =
      tool?.description.split("\n")[0] ??
      (pool.kind === "agent" ? "A named agent." : ROLES[pool.name.match(/@\w+$/)?.[0]]);
    return row(
      `${pool.kind} ${pool.name}`,
      pool === chosen,
      h(
        "td.id",
        h(
          "a",
          {
            href: changed({ pool: pool.name }),
            "data-row": "follow",
            "aria-current": pool === chosen && "true",
          },
          pool.name,
        ),
      ),
      h("td", effect(tool?.effect)),
      h(
        "td",
        pool.paused
          ? status("waiting", `${number(pool.alive)}, paused`)
          : pool.alive
            ? status("succeeded", number(pool.alive))
            : status(stuck(pool) ? "failed" : "pending", "nobody"),
      ),
      amount(pool.waiting),
      amount(pool.running),
      h("td.soft", about),
    );
  };
  return [
    h("div.toolbar", h("h1", "Agents"), filter(route, "find", "Filter by tool or app")),
    pauseList(pauses),
    h(
      "div.split",
      h(
        "div.card.scrolls",
        found.length
          ? table(
              "pools",
              ["Pool", "Effect", "Served by", ">Waiting", ">Running", "Description"],
              found.map(line),
            )
          : empty(
              sought ? "No pool matches" : "No tool is registered",
              !sought && ["Start ", h("code", "planbus executor --app FILE"), "."],
            ),
      ),
      h(
        "aside.card.panel",
        { key: chosen?.name ?? "", class: chosen && "chosen" },
        chosen
          ? poolPanel(chosen, tools.get(chosen.name), agents)
          : section(`Alive: ${number(agents.length)}`, roster(agents)),
      ),
    ),
  ];
}

const roster = (agents) =>
  agents.length
    ? h(
        "ul.roster",
        agents.map((agent) =>
          h(
            "li",
            { key: agent.id },
            tag(agent.role, Object.hasOwn(TONES, agent.role) ? TONES[agent.role] : "plain"),
            h("span.id", agent.id),
            agent.serves.length > 0 &&
              h("span.soft", { title: agent.serves.join("\n") }, counted(agent.serves.length, "pool")),
          ),
        ),
      )
    : h("p.soft", "Nobody.");

const poolPanel = (pool, tool, agents) => [
  h(
    "header",
    h("h2.id", pool.name),
    effect(tool?.effect),
    h("a.bare", { href: changed({ pool: "" }), "aria-label": "Close the pool", "data-key": "Escape" }, "✕"),
  ),
  pool.kind === "pool" && may("admin") && pauseButton(pool),
  tool && [
    h("p.prose", tool.description),
    fields(
      ["Idempotent", tool.idempotent ? "yes" : "no"],
      ["Timeout", duration(tool.timeout)],
      ["Requires", tool.requires.join(", ")],
    ),
  ],
  section("Served by", roster(agents.filter((agent) => agent.serves.includes(pool.name)))),
  tool && [
    section("Schema of its arguments", block(tool.args)),
    section("Schema of its result", block(tool.result)),
  ],
];
