// The places of the top bar, and the letter that leads to each after `g`.

import { isConfined } from "./api.js";

// A `shared` one is about all tenants and apps. On a phone, an `extra` one is behind More.
const PLACES = [
  { view: "runs", label: "Runs", key: "r", within: "run" },
  { view: "inbox", label: "Inbox", key: "i" },
  { view: "threads", label: "Chat", key: "c", within: "thread" },
  { view: "world", label: "World", key: "w" },
  { view: "usage", label: "Usage", key: "u" },
  { view: "triggers", label: "Triggers", key: "t", shared: true, extra: true },
  { view: "policy", label: "Policy", key: "p", shared: true, extra: true },
  { view: "agents", label: "Agents", key: "a", shared: true, extra: true },
];

/** Those that the signed-in token may see. */
export const places = () => PLACES.filter((place) => !(place.shared && isConfined()));
