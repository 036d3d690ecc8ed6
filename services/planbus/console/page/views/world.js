// The facts of the world, beside the chosen one's beliefs, provenance and history.

import { get, me, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import { brief } from "../json.js";
import {
  choices,
  empty,
  filter,
  offsetOf,
  pager,
  row,
  runLink,
  table,
  time,
  unlessRefused,
} from "../parts.js";
import { changed } from "../route.js";
import { authorOf, factPanel, factTags } from "./fact.js";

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
  return listed.list.catch((error) => {
    listed = null;
    return unlessRefused(error);
  });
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
      h("td", factTags(fact), " ", h("span.id.soft", brief(fact.value))),
      h("td.number", fact.version),
      h("td.soft", authorOf(fact)),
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
        list.facts?.length
          ? table("facts", ["Key", "Value", ">Version", "By", ">Written"], list.facts.map(line))
          : nothing(list, route),
        !list.refused && pager("offset", offsetOf(route.offset), ROWS, list.total),
      ),
      trail &&
        h("aside.card.panel", { key: route.key, "aria-label": "The fact" }, factPanel(trail, history, route)),
    ),
  ];
}

let chosen;

/** A narrow screen has room for the list or for a fact, so each is brought into view when it returns. */
export function drawn({ key }) {
  const list = document.querySelector(".of-world .scrolls");
  if (key && key !== chosen && !list.checkVisibility()) document.querySelector("main").scrollTo(0, 0);
  if (!key && chosen) {
    const rows = [...list.querySelectorAll("[data-row]")];
    rows.find((each) => each.hash === changed({ key: chosen }))?.scrollIntoView({ block: "nearest" });
  }
  chosen = key;
}

/** It speaks only of what was looked through. */
function nothing({ refused, total }, { prefix, disputed, run }) {
  if (refused) return empty("These facts cannot be listed", refused);
  if (total > 0)
    return empty(
      "The list ends before this page",
      h("a", { href: changed({ offset: "" }) }, "Go to its start"),
    );
  const whose = run ? " of this run" : me.world ? " that you may read" : "";
  if (prefix)
    return empty(
      `No ${disputed ? "disputed " : ""}key${whose} starts with ${brief(prefix)}`,
      h("a", { href: changed({ prefix: "" }) }, disputed ? "Show all disputes" : "Show all facts"),
    );
  if (disputed)
    return empty(
      `No key${whose} is disputed`,
      "A key is disputed while its authors' beliefs differ and no rule has settled it.",
    );
  return empty(
    `There are no facts${whose}`,
    "Tools write them with ",
    h("code", run ? "ctx.run_world" : "ctx.world"),
    ".",
  );
}
