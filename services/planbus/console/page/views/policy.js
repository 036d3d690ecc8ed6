// The namespace's policy and the apps', with their history. For reading only.

import { get } from "../api.js";
import { h } from "../dom.js";
import { dated } from "../format.js";
import { documentBlock, empty, fields, section, tag, time } from "../parts.js";
import { changed, link } from "../route.js";

const MARKS = { "+": "ins", "-": "del" };

export const title = () => "Policy";
export const load = ({ app, version, before }) => get("page/policies", { app, version, before });

const ownerOf = (app) => (app ? `app ${app}` : "the namespace");

function changeOf({ cleared, lapsed, source }) {
  if (cleared) return "Cleared";
  if (lapsed) return "The app was started with no policy, so only its retention counts";
  return source || "Set by an earlier planbus";
}

export function draw({ apps, latest, versions, next, chosen }, route) {
  const owner = (app) =>
    h(
      "a",
      { href: link("policy", { app }), "aria-current": (route.app ?? "") === app && "true" },
      app ? `App ${app}` : "Namespace",
    );
  const entry = (each) =>
    h(
      "a.entry",
      {
        key: each.version,
        href: changed({ version: each.version }),
        "data-row": "follow",
        "aria-current": each.version === chosen.version.version && "true",
      },
      h(
        "div",
        h("strong", `Version ${each.version}`, each.by && ` by ${each.by}`),
        each.at && h("span.soft", time(each.at)),
      ),
      h("p.soft", changeOf(each)),
    );
  const hint = route.app
    ? "The namespace's policy governs its runs, if there is one."
    : ["Set one with ", h("code", "planbus policy apply FILE"), "."];
  return [
    h(
      "div.toolbar",
      h("h1", "Policy"),
      h("nav.choices", { "aria-label": "Whose policy" }, ["", ...apps].map(owner)),
    ),
    chosen
      ? h(
          "div.split.leading",
          h(
            "nav.card.entries",
            { "aria-label": "History" },
            route.before &&
              h("a.entry", { key: "first", href: changed({ before: "" }) }, "Back to the newest"),
            versions.map(entry),
            next !== null &&
              h("a.entry", { key: "next", href: changed({ before: next }) }, "Earlier versions"),
          ),
          panel(chosen, latest, route.app),
        )
      : h("div.card", empty(`There has been no policy of ${ownerOf(route.app)}`, hint)),
  ];
}

function panel({ version, text, changes }, latest, app) {
  const isLatest = version.version === latest;
  const isInForce = isLatest && !version.cleared && !version.lapsed;
  return h(
    "article.card.panel",
    { key: version.version },
    h(
      "header",
      h("h2", `Version ${version.version} of the policy of ${ownerOf(app)}`),
      isInForce ? tag("current", "succeeded") : !isLatest && tag("replaced"),
    ),
    fields(["By", version.by], ["At", version.at && dated(version.at)], ["How", changeOf(version)]),
    changes &&
      section(
        `Changes from version ${version.version - 1}`,
        changes.length
          ? h("div.block.tall", h("pre.changes", changes.map(changedLine)))
          : h("p.soft", "Its text is the same."),
      ),
    !version.cleared && section("The whole policy", documentBlock("the policy", text)),
  );
}

const changedLine = (line) =>
  line.startsWith("@@") ? h("span.soft", "⋯") : h(MARKS[line[0]] ?? "span", line);
