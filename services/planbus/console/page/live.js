// Keeps what is shown up to date, without ever asking faster than the server can answer.

import { events } from "./api.js";

const HIDDEN_MS = 20_000;
// A request that has waited out an outage says nothing of how busy the server is.
const MAX_REST_MS = 5000;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Runs `work` again when it is woken, or after the milliseconds that it returns. */
export class Refresher {
  #work;
  #timer;
  #turn = 0;
  #busy = false;
  #woken = false;
  #notBefore = 0;

  constructor(work) {
    this.#work = work;
  }

  /** Supersedes a refresh in progress, whose `current()` is false from then on. */
  async now() {
    const turn = ++this.#turn;
    const current = () => turn === this.#turn;
    const began = performance.now();
    clearTimeout(this.#timer);
    [this.#busy, this.#woken] = [true, false];
    const pause = await this.#work(current);
    if (!current()) return;
    this.#busy = false;
    this.#notBefore =
      performance.now() + Math.min(Math.max(250, 3 * (performance.now() - began)), MAX_REST_MS);
    if (pause !== null) this.#after(this.#woken ? 0 : document.hidden ? HIDDEN_MS : pause);
  }

  wake() {
    this.#woken = true;
    if (!this.#busy) this.#after(0);
  }

  #after(pause) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.now(), Math.max(pause, this.#notBefore - performance.now()));
  }
}

let listening;

/** Only while the page is visible: a browser allows six connections to a server, for all its tabs. */
export async function listen(onChange, lost) {
  listening?.abort();
  const { signal } = (listening = new AbortController());
  while (!signal.aborted && !document.hidden) {
    try {
      for await (const changed of events("page/changes", signal)) onChange(changed);
    } catch (error) {
      if (error.code === "unauthorized") return lost();
    }
    if (signal.aborted) return;
    lost();
    await sleep(2000);
  }
}
