// What was spent, by tenant, app and model, and how much of each budget is used.

import { get, me } from "../api.js";
import { h } from "../dom.js";
import { counted, dated, dollars, number } from "../format.js";
import {
  choices,
  empty,
  filter,
  offsetOf,
  pager,
  problem,
  table,
  tag,
  time,
  unlessRefused,
} from "../parts.js";
import { changed } from "../route.js";
import { inUtc, timeField } from "../times.js";
import { toneOfShare } from "./budget.js";

const PAGE_SIZE = 50;
const PERIODS = [
  ["", "This month"],
  ["1h", "1 hour"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
  ["30d", "30 days"],
];
const GROUPS = [
  ["", "Each"],
  ["tenant", "By tenant"],
  ["app", "By app"],
  ["model", "By model"],
];
const COLUMNS = { tenant: "Tenant", app: "App", model: "Model" };
const UNITS = {
  usd: dollars,
  tokens: (amount) => counted(amount, "token"),
  runs: (amount) => counted(amount, "run"),
};
const FIRST = { spent: "", budgets: "" };

export const title = () => "Usage";
// Each request reads the whole ledger of the period.
export const pause = () => 30_000;

export const load = ({ tenant, app, since, until }) =>
  get("v1/usage", {
    tenant: tenant?.trim(),
    app: app?.trim(),
    since: inUtc(since),
    until: inUtc(until),
  }).catch(unlessRefused);

export function draw(usage, route) {
  return [
    h(
      "div.toolbar",
      h("h1", "Usage"),
      h(
        "div.filters",
        !me.tenant && filter(route, "tenant", "Tenant", FIRST),
        filter(route, "app", "App", FIRST),
      ),
    ),
    usage.refused ? problem("This cannot be shown", usage.refused) : budgets(usage.budgets, route),
    h(
      "div.toolbar",
      { key: "period" },
      h("h2", "Spending"),
      choices("Period", "since", route.until ? "other" : route.since, PERIODS, { until: "", spent: "" }),
      timeField(route, "since", "From", { spent: "" }),
      timeField(route, "until", "Until", { spent: "" }),
      choices("Totals", "by", route.by, GROUPS, { spent: "" }),
    ),
    !usage.refused && spending(usage, route),
  ];
}

const shareOf = ({ used, reserved, limit }) => (limit ? (used + reserved) / limit : 1);

function budgets(all, route) {
  const offset = offsetOf(route.budgets);
  const fullest = all.toSorted((one, other) => shareOf(other) - shareOf(one));
  return h(
    "section.part",
    h("h2", "Budgets"),
    all.length
      ? h("ul.budgets", fullest.slice(offset, offset + PAGE_SIZE).map(budget))
      : h(
          "p.soft",
          "There is no budget to list here. A budget per user, or per any key but the tenant, is enforced but not listed.",
        ),
    pager("budgets", offset, PAGE_SIZE, all.length),
  );
}

function budget(each) {
  const [write, share] = [UNITS[each.unit], shareOf(each)];
  const tone = toneOfShare(share);
  const whose = each.tenant ?? (each.per ? "Runs with no tenant" : "All tenants together");
  return h(
    "li.card",
    h(
      "header",
      h("strong", whose),
      each.used >= each.limit
        ? tag("spent", "failed")
        : h("span.soft", `${Math.floor((100 * each.used) / each.limit)}%`),
    ),
    h(
      "div.track",
      share > 0 && h("i", { class: `is-${tone}`, style: { width: `${Math.min(share, 1) * 100}%` } }),
    ),
    h(
      "p",
      `${each.unit === "usd" ? write(each.used) : number(each.used)} of ${write(each.limit)} per ${each.window}`,
      each.reserved > 0 && `, and ${write(each.reserved)} reserved`,
    ),
    h("small", "Resets ", time(each.resets_at), `, at ${dated(each.resets_at)}`),
    h("small", h("code", each.rule), ` of ${each.app ? `app ${each.app}` : "the namespace"}`),
  );
}

const sum = (rows, unit) => rows.reduce((total, each) => total + each[unit], 0);

function spending({ spending: all, since, until }, route) {
  const period = `since ${dated(since)}${until ? `, until ${dated(until)}` : ""}`;
  if (!all.length) return h("div.card", empty("Nothing was spent", `That is ${period}.`));
  const names = Object.hasOwn(COLUMNS, route.by ?? "") ? [route.by] : Object.keys(COLUMNS);
  const groups = [...Map.groupBy(all, (each) => JSON.stringify(names.map((name) => each[name]))).values()]
    .map((rows) => ({ ...rows[0], usd: sum(rows, "usd"), tokens: sum(rows, "tokens") }))
    .sort((one, other) => other.usd - one.usd || other.tokens - one.tokens);
  const cell = (each, name) => {
    if (each[name] === null) return h("td.soft", name === "model" ? "tools" : "none");
    return h(
      "td",
      name === "model" ? each[name] : h("a", { href: changed({ [name]: each[name], ...FIRST }) }, each[name]),
    );
  };
  const amounts = ({ usd, tokens }) => [h("td.number", dollars(usd)), h("td.number", number(tokens))];
  const offset = offsetOf(route.spent);
  const rows = groups.slice(offset, offset + PAGE_SIZE).map((each) =>
    h(
      "tr",
      names.map((name) => cell(each, name)),
      amounts(each),
    ),
  );
  const total = h(
    "tr.total",
    h("td", { colspan: names.length }, `Total ${period}`),
    amounts({ usd: sum(all, "usd"), tokens: sum(all, "tokens") }),
  );
  return [
    h(
      "div.card",
      table("spending", [...names.map((name) => COLUMNS[name]), ">Cost", ">Tokens"], [rows, total]),
    ),
    pager("spent", offset, PAGE_SIZE, groups.length),
  ];
}
