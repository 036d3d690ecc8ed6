// A run's usage against its limits.

import { h } from "../dom.js";
import { dollars, duration, number } from "../format.js";

const LIMITS = [
  ["usd", "Cost", dollars],
  ["tokens", "Tokens", number],
  ["seconds", "Time", duration],
  ["calls", "Calls", number],
  ["steps", "Steps", number],
  ["replans", "Replans", number],
];

export const toneOfShare = (share) => (share >= 1 ? "failed" : share >= 0.8 ? "waiting" : "running");

export function meter(label, share, text, tone) {
  const fill = h("i", { class: `is-${tone}`, style: { width: `${Math.min(share, 1) * 100}%` } });
  return [
    h("dt", label),
    h("dd.track", { class: share === null && "none" }, share > 0 && fill),
    h("dd.number", text),
  ];
}

export function budget({ used, limits }) {
  const line = ([name, label, write]) => {
    const limit = JSON.isRawJSON(limits?.[name]) ? null : (limits?.[name] ?? null);
    if (limit === null)
      return (
        (used[name] > 0 || name === "usd") &&
        meter(label, null, [write(used[name]), h("span.soft", ", no limit")])
      );
    const share = limit ? used[name] / limit : Number(used[name] > 0);
    return meter(
      label,
      share,
      [write(used[name]), h("span.soft", ` of ${write(limit)}`)],
      toneOfShare(share),
    );
  };
  return h("dl.meters", LIMITS.map(line));
}
