// Recent threads, and the dialog that starts one.

import { get, may, me, newId, post, stored, threadPath } from "../api.js";
import { dialog, form, labelled, notify, optional } from "../dialog.js";
import { h } from "../dom.js";
import { ended } from "../format.js";
import { typed } from "../json.js";
import { empty, filter, row, status, table, time } from "../parts.js";
import { changed, go, link } from "../route.js";
import { messageSender } from "./messages.js";
import { codeField } from "./start.js";

export const title = () => "Chat";
export const concerns = ({ runs, more }) => more || runs.some((id) => id.includes("~"));
export const pause = ({ threads }) => threads.some((each) => !ended(each.status)) && 3000;

export const load = ({ text, cursor }) => get("page/threads", { text, cursor });

export function draw({ threads, next }, route) {
  const heads = ["Latest run", "Its first message", "Thread", "App", "User", ">Updated"];
  return [
    h(
      "div.toolbar",
      h("h1", "Chat"),
      may("client") && h("button", { onclick: startThread }, "New thread"),
      filter(route, "text", "Filter by thread, app or user", { cursor: "" }),
    ),
    h("div.card", threads.length ? table("threads", heads, threads.map(line)) : nothing(route, next)),
    h(
      "div.pager",
      route.cursor && h("a.button", { key: "first", href: changed({ cursor: "" }) }, "Newest"),
      next !== null && h("a.button", { key: "next", href: changed({ cursor: next }) }, "Older"),
    ),
  ];
}

function nothing(route, next) {
  if (next !== null) return empty("No thread among these runs", "Older ones have yet to be looked through.");
  const all = h("a", { href: link("threads") }, "Show all threads");
  if (route.cursor) return empty(route.text ? "No older thread matches" : "There are no older threads", all);
  if (route.text) return empty("No thread matches", all);
  return empty("There are no threads yet", "A thread is a conversation with an app.");
}

const line = (thread) =>
  row(
    thread.id,
    false,
    h("td", status(thread.status)),
    h("td", h("a", { href: link("thread", { id: thread.id }), "data-row": true }, thread.goal)),
    h("td.id.soft", { title: thread.id }, thread.id),
    h("td.soft", thread.app),
    h("td.soft", thread.user),
    h("td.number.soft", thread.updated_at ? time(thread.updated_at) : "not yet"),
  );

// It survives an accidental Esc, and keeps its ids, so that sending it again starts no second thread.
let draft = null;

function newDraft() {
  const made = {
    id: `chat-${newId()}`,
    text: h("textarea", { rows: 3, required: true, autofocus: true }),
    principal: codeField(1, '{"tenant": "acme"}'),
    send: messageSender((body) => post(`${threadPath(made.id)}/messages`, body).catch(renamed)),
  };
  const renamed = (error) => {
    if (error.code === "conflict") {
      error.message = `An earlier try, with other values, did start thread ${made.id}. Send this again to start a second one.`;
      made.id = `chat-${newId()}`;
    }
    throw error;
  };
  return made;
}

async function startThread() {
  const address = location.hash;
  const { planners } = await get("page/deployment");
  if (address !== location.hash || document.querySelector("dialog[open]")) return;
  if (!planners.length) return dialog("New thread", () => h("p", "No app has a planner, so none can reply."));
  const own = (draft ??= newDraft());
  const preferred = own.app ?? stored.get("app");
  const app = h(
    "select",
    planners.map((value) => h("option", { value, selected: value === preferred }, value)),
  );
  const send = async () => {
    const principal = typed(own.principal.value, "The principal");
    const { run_id: run } = await own.send(own.text.value, { app: (own.app = app.value), principal });
    if (draft === own) draft = null;
    stored.set("app", own.app);
    const id = run.slice(0, run.lastIndexOf("~"));
    if (!element.open)
      return notify("succeeded", "Thread ", h("a.id", { href: link("thread", { id }) }, id), " has started.");
    element.close();
    go("thread", { id });
  };
  const element = dialog(
    "New thread",
    () =>
      form(
        "Starting a thread",
        send,
        [
          labelled("Message", own.text),
          labelled("App", app),
          !me.name && labelled(optional("Principal"), own.principal),
        ],
        h("button.primary", "Send"),
      ),
    { keepsEdits: true },
  );
}
