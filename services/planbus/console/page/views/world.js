// The facts of the world, beside the chosen one's beliefs, provenance and history.

import { get, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import { brief } from "../json.js";
import { choices, empty, filter, pager, row, runLink, table, time } from "../parts.js";
import { changed } from "../route.js";
import { disputeTag, factPanel } from "./fact.js";

const [ROWS, FRESH_MS] = [50, 5000];

export const title = () => "World";

// Listing reads every key under the prefix, so moving from one fact to the next does not list again.
let listed = null;

export function concerns({ world }) {
  if (world && listed) listed.stale = true;
  return world;
}

async function facts(query) {
  const [name, at] = [JSON.stringify(query), performance.now()];
  if (listed?.name !== name || listed.stale || at - listed.at > FRESH_MS)
    listed = { name, at, list: get("v1/world/facts", query) };
  return listed.list;
}

export async function load({ prefix, disputed, run, offset, key, version, older }) {
  const [list, trail, history] = await Promise.all([
    facts({ prefix, disputed, run, offset, limit: ROWS }),
    key && get("v1/world/why", { key, run, version }).catch(unlessMissing),
    key && get("v1/world/history", { key, run, cursor: older, limit: 20 }).catch(unlessMissing),
  ]);
  return { list, trail, history };
}

export function draw({ list, trail, history }, route) {
  const first = { offset: "" };
  const line = (fact) =>
    row(
      fact.key,
      fact.key === route.key,
      h(
        "td.id",
        { title: fact.key },
        h(
          "a",
          {
            href: changed({ key: fact.key, version: "", older: "" }),
            "data-row": "follow",
            "aria-current": fact.key === route.key && "true",
          },
          fact.key,
        ),
      ),
      h("td", disputeTag(fact), " ", h("span.id.soft", brief(fact.value))),
      h("td.number", fact.version),
      h("td.soft", fact.author),
      h("td.number.soft", time(fact.at)),
    );
  return [
    h(
      "div.toolbar",
      h("h1", "World"),
      choices(
        "Which facts",
        "disputed",
        route.disputed,
        [
          ["", "All facts"],
          ["true", "Disputed"],
        ],
        first,
      ),
      route.run && h("span.soft", "The keys of run ", runLink(route.run), " alone"),
      filter(route, "prefix", "Keys that start with", first),
    ),
    h(
      "div.split.wide",
      h(
        "div.card.scrolls",
        list.facts.length
          ? table("facts", ["Key", "Value", ">Version", "By", ">Written"], list.facts.map(line))
          : nothing(route),
        pager("offset", Number(route.offset) || 0, ROWS, list.total),
      ),
      trail &&
        h("aside.card.panel", { key: route.key, "aria-label": "The fact" }, factPanel(trail, history, route)),
    ),
  ];
}

function nothing({ prefix, disputed }) {
  if (disputed)
    return empty(
      "No dispute is open",
      "A key is disputed while its authors' beliefs differ and no rule has settled it.",
    );
  return prefix
    ? empty("No key starts so")
    : empty("There are no facts yet", "Tools write them with ", h("code", "ctx.world"), ".");
}
