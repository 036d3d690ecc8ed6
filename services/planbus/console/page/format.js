// Amounts and times as people read them.

export const number = (amount) => amount.toLocaleString("en-US");
export const counted = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const spaced = (code) => code.replaceAll("_", " ");
export const now = () => Date.now() / 1000;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)}ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  const units = [
    [86_400, "d", 3600, "h"],
    [3600, "h", 60, "m"],
    [60, "m", 1, "s"],
  ];
  const [size, big, part, small] = units.find(([least]) => whole >= least);
  const rest = Math.floor((whole % size) / part);
  return `${Math.floor(whole / size)}${big}${rest ? ` ${rest}${small}` : ""}`;
}

export function relative(at) {
  const seconds = Math.abs(now() - at);
  const unit = [
    [86_400, "d"],
    [3600, "h"],
    [60, "m"],
  ].find(([size]) => seconds >= size);
  if (!unit) return at > now() + 5 ? `in ${Math.round(seconds)}s` : "just now";
  const amount = `${Math.floor(seconds / unit[0])}${unit[1]}`;
  return at > now() ? `in ${amount}` : `${amount} ago`;
}

export const dollars = (usd) =>
  `$${usd.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: usd >= 1 ? 2 : 6 })}`;

export const priced = (cost) =>
  [cost?.usd && dollars(cost.usd), cost?.tokens && counted(cost.tokens, "token")].filter(Boolean).join(" · ");

export const some = (names, most = 12) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

export const toolName = (tool) => tool.replace(/^(.*):@run$/, "app $1");

export const ended = (status) => ["succeeded", "failed", "cancelled"].includes(status);

export const dated = (at) => new Date(at * 1000).toLocaleString();

/** As a filter takes it. Empty if there is none. */
export function tenantOf(principal) {
  const tenant = principal?.tenant ?? "";
  return typeof tenant === "string" ? tenant : JSON.stringify(tenant);
}
