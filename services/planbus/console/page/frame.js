// The frame around every view: the top bar, the notices, and signing in.

import { isConfined, may, me, stored } from "./api.js";
import { dialog, form, labelled } from "./dialog.js";
import { h, kept, show } from "./dom.js";
import { help } from "./keys.js";
import { link, refresh } from "./route.js";
import { startRun } from "./views/start.js";

const PLACES = [
  ["runs", "Runs"],
  ["inbox", "Inbox"],
  ["world", "World"],
  ["agents", "Agents"],
];
const logo = () => h("img", { src: "icon.svg", alt: "", width: 22, height: 22 });

export const applyTheme = () => (document.documentElement.dataset.theme = stored.get("theme"));

export function drawFrame({ view, deployment, waiting, trouble }) {
  const current = view === "run" ? "runs" : view;
  const places = PLACES.filter(([name]) => name !== "agents" || !isConfined());
  const place = ([name, label]) =>
    h(
      "a",
      { href: link(name), "aria-current": name === current && "page" },
      label,
      name === "inbox" && waiting && h("span.count", waiting),
    );
  show(
    document.getElementById("bar"),
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    h(
      "span.brand",
      logo(),
      "planbus",
      deployment && h("span.tag", { title: "Namespace" }, deployment.namespace),
    ),
    h("nav", { "aria-label": "Main" }, places.map(place)),
    h("span.pulse", { class: trouble ? "is-failed" : "is-succeeded" }, trouble ? "Not live" : "Live"),
    me?.name &&
      h("span.tag", { title: me.roles.join(", ") }, [me.name, me.tenant].filter(Boolean).join(" · ")),
    h("button.quiet", { onclick: help, "data-key": "?" }, "Keys"),
    h("button.quiet", { onclick: settings }, "Settings"),
    may("client") && h("button.primary", { onclick: () => startRun(deployment), "data-key": "n" }, "New run"),
  );
  const idle = deployment?.routers === 0 && [
    "No router is running, so no run can move. Start ",
    h("code", "planbus router"),
    ".",
  ];
  const notice = trouble ? `${trouble} Trying again.` : idle;
  show(document.getElementById("notices"), notice && h("p", notice));
}

function settings() {
  const name = h("input", {
    type: "text",
    value: stored.get("name"),
    placeholder: "console",
    maxlength: 200,
    autofocus: true,
  });
  const themes = [
    ["", "As the system"],
    ["light", "Light"],
    ["dark", "Dark"],
  ];
  const theme = h(
    "select",
    themes.map(([value, label]) => h("option", { value, selected: value === stored.get("theme") }, label)),
  );
  const signOut = () => (stored.set("token", ""), location.reload());
  dialog("Settings", (close) =>
    form(
      "Settings",
      () => (
        stored.set("name", name.value),
        stored.set("theme", theme.value),
        applyTheme(),
        close(),
        refresh()
      ),
      [
        !me?.name &&
          labelled("Your name", name, "It is recorded with what you approve, deny, answer and cancel."),
        labelled("Theme", theme),
      ],
      [h("button.primary", "Save"), h("button", { type: "button", onclick: signOut }, "Forget the token")],
    ),
  );
}

/** `enter` tries the stored token, and throws if it is refused. */
export function drawSignIn(enter) {
  const make = () => {
    const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
    const hint = "Give your own token or PLANBUS_CONSOLE_TOKEN, or open the link that the console printed.";
    const send = () => (stored.set("token", token.value.trim()), enter());
    queueMicrotask(() => token.focus());
    return h(
      "div.signin.card",
      h("h1.brand", logo(), "planbus"),
      form("Signing in", send, labelled("Token", token, hint), h("button.primary", "Sign in")),
    );
  };
  show(document.getElementById("bar"));
  show(document.getElementById("notices"));
  show(document.querySelector("main"), kept("signin", make));
}
