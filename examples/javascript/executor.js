// An executor of one tool, js:append_note, written from "An executor" in docs/protocol.md.
import { randomUUID } from "node:crypto";
import { appendFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { jetstream } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

const tool = {
  app: "js",
  name: "append_note",
  description: "Add a line to notes.txt, with the trace that it belongs to.",
  args: { type: "object", properties: { text: { type: "string" } }, required: ["text"] },
  effect: "write",
};

async function appendNote({ text }, trace) {
  await appendFile("notes.txt", `${trace} ${JSON.stringify(text)}\n`);
  return { words: text.split(/\s+/).filter(Boolean).length };
}

const namespace = process.env.PLANBUS_NAMESPACE ?? "default";
const prefix = `planbus.${namespace}`;
const pool = `${tool.app}:${tool.name}`;
const id = `js-${randomUUID()}`;
const nats = await connect({ servers: process.env.NATS_URL, maxReconnectAttempts: -1 });
const js = jetstream(nats);
const now = () => Date.now() / 1000;
const failed = (code, message, took_effect) => ({ kind: "failed", failure: { code, message }, took_effect });

async function store(subject, body) {
  const msgID = randomUUID();
  for (;;) {
    try {
      return await js.publish(subject, JSON.stringify(body), { msgID });
    } catch (error) {
      console.error(`Trying ${subject} again: ${error}`);
      await sleep(500);
    }
  }
}

// The payload to reply with, or null to say nothing.
async function outcome(message, call, trace) {
  const claim = message.headers?.get("Planbus-Claim");
  try {
    if (claim) await js.publish(claim, '{"v":1}', { expect: { lastSubjectSequence: 0 } });
  } catch (error) {
    if (error.code !== 10071) throw error;
    return message.redelivered ? failed("lost", "an earlier delivery claimed the call", "running") : null;
  }
  if (!call) return failed("too_large", "this executor reads no blobs", "no");
  if (call.not_after < now()) return failed("unavailable", "the call came too late", "no");
  if (call.effect !== tool.effect || call.idempotent) return failed("tool_changed", "plan it again", "no");
  if (call.grant) return failed("not_granted", "this executor enforces no grant", "no");
  try {
    return { kind: "returned", value: await appendNote(call.args, trace) };
  } catch (error) {
    return failed("crashed", String(error), "maybe");
  }
}

async function serve(message) {
  const body = message.json();
  const { v, id: call, from, to, trace_id, run_id, reply_to, payload } = body.spilled ?? body;
  if (v !== 1 || !reply_to || !(body.spilled || payload.kind === "call")) throw new Error("it is no call");
  const began = now();
  const result = await outcome(message, body.payload, message.headers?.get("traceparent") || trace_id);
  if (result) {
    const work = { agent: id, began, seconds: now() - began };
    const reply = { v: 1, id: randomUUID(), from: to, to: from, type: "result", trace_id, run_id };
    await store(reply_to, { ...reply, payload: { ...result, call, work } });
  }
  message.ack();
}

let held = null;
await store(`${prefix}.registry.${pool}`, { v: 1, tool });
setInterval(() => {
  nats.publish(`${prefix}.presence.${id}`, JSON.stringify({ id, role: "executor", serves: [pool] }));
  held?.working();
}, 1000);
for (; ; held = null) {
  try {
    const consumer = await js.consumers.get(`planbus_${namespace}_CALL`, pool.replace(":", "~"));
    held = await consumer.next({ expires: 2000 });
    if (held) await serve(held).catch(() => held.nak(5000));
  } catch {
    await sleep(250); // The router makes the consumer with the first call.
  }
}
