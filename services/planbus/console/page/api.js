// Calls to the HTTP API. Paths are relative, so that a proxy may serve the console under any prefix.

import { parse } from "./json.js";

// Not a cookie, which a browser would also send to every other port of this host.
export const stored = {
  get: (name) => localStorage.getItem(`planbus.${name}`) ?? "",
  set: (name, value) => localStorage.setItem(`planbus.${name}`, value),
};

// What a tab has kept of one sign-in, such as drafts and addresses, is gone before any module reads it in the next.
if (sessionStorage.getItem("planbus.signin") !== stored.get("signin")) sessionStorage.clear();
sessionStorage.setItem("planbus.signin", stored.get("signin"));

/** This page's own copy, so that it never acts as someone who has signed in in another tab. */
export let token = stored.get("token");
/** Who is signed in, once `identify` has asked. The operator's token has no name. */
export let me = null;
let natsRoles;

/** Throws if the token is refused. Returns false if it is good, but this page has had another. */
export async function identify(candidate = token) {
  if (me && candidate === token) return true;
  const ask = (path) => call(path, {}, candidate).then(bodyOf);
  const [identity, deployment] = await Promise.all([ask("v1/me"), ask("page/deployment")]);
  if (me && candidate !== token) return false;
  [me, natsRoles, token] = [identity, deployment.nats_roles, candidate];
  return true;
}

const covers = (held, roles) => Boolean(held?.some((role) => role === "admin" || roles.includes(role)));

/** Whether the console's own NATS user has one of the roles. No token can do more than that user. */
export const consoleMay = (...roles) => covers(natsRoles, roles);

/** Only for leaving out what the server would refuse. */
export const may = (...roles) => covers(me?.roles, roles) && consoleMay(...roles);
export const isConfined = () => Boolean(me?.tenant || me?.apps);

export const signer = () => (me?.name ? undefined : stored.get("name").trim() || undefined);

/** The space keeps a browser from reading "." or ".." as a folder. */
const segment = (id) => encodeURIComponent(/^\.\.?$/.test(id) ? ` ${id}` : id);
export const runPath = (id, area = "v1") => `${area}/runs/${segment(id)}`;
export const threadPath = (id, area = "v1") => `${area}/threads/${segment(id)}`;

export const queryOf = (fields) =>
  String(
    new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== "")),
  ).replace(/^./, "?$&");

/** Whether an error is from an outage, so that the same request may succeed later. */
export const isPassing = (error) => ["offline", "unavailable"].includes(error.code);

/** Whether a request that ended in this error may have taken effect all the same. */
export const mayHaveActed = (error) => isPassing(error) || error.code === "internal";

const errorOf = ({ code, message }) => Object.assign(new Error(message), { code });

async function call(path, options, bearer = token) {
  let response;
  try {
    const headers = {
      ...options?.headers,
      Authorization: `Bearer ${bearer.replace(/[^!-~]/g, "")}`,
    };
    response = await fetch(`api/${path}`, { ...options, headers });
  } catch {
    throw errorOf({ code: "offline", message: "The console's server does not answer." });
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw errorOf(body?.error ?? { code: "offline", message: `A proxy answered ${response.status}.` });
}

const bodyOf = async (response) => parse((await response.text()) || "null");

export const get = (path, query = {}) => call(path + queryOf(query)).then(bodyOf);

export const post = (path, body) =>
  call(path, {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  }).then(bodyOf);

export const remove = (path, query = {}) => call(path + queryOf(query), { method: "DELETE" });

/** For a request that names what it creates, so that it can be sent again. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );

/** For an optional part of a view: if it is missing, the rest is still shown. */
export function unlessMissing(error) {
  if (error.code !== "not_found") throw error;
  return { missing: error.message };
}

/** Server-sent events. EventSource cannot send the token. */
export async function* events(path, signal) {
  const reader = (await call(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const lines of blocks.map((block) => block.split("\n"))) {
      const data = lines.find((line) => line.startsWith("data: "))?.slice(6);
      if (lines[0] === "event: refusal") throw errorOf(parse(data).error);
      if (data) yield parse(data);
    }
  }
}
