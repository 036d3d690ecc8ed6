// A run's reply as it is being written.

import { events, isPassing, runPath } from "../api.js";
import { sleep } from "../live.js";

const RETRY_MS = 1000;

/** Follows the run until it ends or `stop` is called. `changed` is called after each change. */
export class Reply {
  text = "";
  progress = "";
  /** The connection is broken, so the text may be behind. */
  broken = false;
  #changed;
  #stopper = new AbortController();

  constructor(run, changed) {
    this.run = run;
    this.#changed = changed;
    this.#follow(this.#stopper.signal);
  }

  stop() {
    this.#stopper.abort();
  }

  async #follow(signal) {
    while (!signal.aborted) {
      try {
        if (await this.#read(signal)) return;
      } catch (error) {
        // The view's own requests find out about a deleted run or a refused token.
        if (error.code && !isPassing(error)) return;
      }
      if (signal.aborted) return;
      this.broken = true;
      this.#changed();
      await sleep(RETRY_MS);
    }
  }

  /** Returns whether the run has ended. */
  async #read(signal) {
    let first = true;
    for await (const chunk of events(`${runPath(this.run)}/stream`, signal)) {
      // Each connection gives the text from its start.
      if (first) [this.text, this.broken] = ["", false];
      if (chunk.kind === "text") [this.text, this.progress] = [this.text + chunk.text, ""];
      else if (chunk.kind === "reset") this.text = "";
      else if (chunk.kind === "progress") this.progress = progressOf(chunk);
      else this.progress = "";
      first = false;
      this.#changed();
      if (chunk.event?.kind === "run_ended") return true;
    }
    return false;
  }
}

const progressOf = ({ step, text, done, total }) =>
  `${step}: ${[text, done != null && (total == null ? done : `${done} of ${total}`)].filter((each) => each || each === 0).join(", ")}`;
