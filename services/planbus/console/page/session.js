// Signing in and out. A loaded page serves one user: for another it is loaded again, so nothing carries over.

import { identify, isPassing, me, stored, token } from "./api.js";
import { form, labelled, notify } from "./dialog.js";
import { h, show } from "./dom.js";
import { brand } from "./frame.js";
import { link } from "./route.js";

const REFUSED = "wrong, revoked or expired";

const tokenIn = (text) => text.match(/#token=(\S+)/)?.[1];
const isRefusal = (error) => ["unauthorized", "forbidden"].includes(error.code);

function loadAgain(why) {
  // Until the new page is there, the old one must be neither seen nor used.
  document.body.hidden = true;
  history.replaceState({ why }, "");
  location.reload();
}

function store(next) {
  if (stored.get("token") === next) return;
  stored.set("signin", `${Date.now()} ${Math.random()}`);
  stored.set("app", "");
  stored.set("token", next);
}

export function signOut() {
  stored.set("name", "");
  store("");
  history.replaceState(null, "", link("runs"));
  loadAgain();
}

/** For a token that the server has refused. The address stays, so that signing in leads back to it. */
export function endSession() {
  // Another tab may have stored a good one meanwhile.
  if (stored.get("token") === token) store("");
  loadAgain(me ? "Your token was revoked or has expired." : `The stored token is ${REFUSED}.`);
}

/** A token is stored only once the server has accepted it. Returns whether this page can go on with it. */
async function enter(candidate) {
  const adopted = await identify(candidate);
  store(candidate);
  if (adopted) sessionStorage.setItem("planbus.signin", stored.get("signin"));
  else loadAgain();
  return adopted;
}

const reasonOf = (error) => (error.code === "unauthorized" ? `It is ${REFUSED}.` : error.message);

/** Calls `begin` once the page has a token, from the address, from storage or from the form. */
export async function signIn(begin) {
  const linked = tokenIn(location.hash);
  let why = history.state?.why;
  if (why) history.replaceState(null, "");
  if (linked) {
    // The token leaves the address at once, so that it is in no bookmark and no shared link.
    history.replaceState(null, "", link("runs"));
    try {
      if (!(await enter(linked))) return;
    } catch (error) {
      // During an outage no token can be checked. With none to lose, the page waits with this one.
      if (!token && isPassing(error)) return (store(linked), loadAgain());
      const verdict = isRefusal(error) ? "was refused" : "could not be checked";
      why = `The link's token ${verdict}. ${reasonOf(error)}`;
      if (token) notify("failed", why, " The page keeps the token that it had.");
    }
  }
  if (token) begin();
  else drawSignIn(why, begin);
}

function drawSignIn(why, begin) {
  const field = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const hint = "Your own token, PLANBUS_CONSOLE_TOKEN, or the link that the console printed.";
  const send = async () => {
    try {
      if (!(await enter(tokenIn(field.value) ?? field.value.trim()))) return;
    } catch (error) {
      throw isRefusal(error) ? new Error(`That token was refused. ${reasonOf(error)}`) : error;
    }
    begin();
  };
  const main = document.querySelector("main");
  show(main);
  show(
    main,
    h(
      "div.signin.card",
      brand("h1"),
      why && h("p.refusal", { role: "alert" }, why),
      form("Signing in", send, labelled("Token", field, hint), h("button.primary", "Sign in")),
    ),
  );
  field.focus();
}

// The token is shared by all tabs. Coming back to a page from the browser's cache, it may have changed too.
for (const type of ["storage", "pageshow"])
  addEventListener(type, () => stored.get("token") !== token && loadAgain());
