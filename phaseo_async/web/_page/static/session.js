// One run on the screen, kept level with the server through refreshes and lost connections.

import { getJson, readEvents, Refusal, request, runPath } from "./api.js";
import { Run } from "./run.js";

const CHANGES_WHAT_IS_SAVED = /^(run\.|model\.(completed|failed|retrying))/;
const MAX_RECONNECT_DELAY_MS = 5000;

export class Session {
  run = new Run();
  problem = null;
  /** A request that begins a turn is on its way. */
  sending = false;
  #lastEventId = null;
  #reading = null;
  #loading = null;
  #savedIsStale = false;
  #closed = new AbortController();
  #changed;

  constructor(runId, changed) {
    this.run.id = runId;
    this.#changed = () => this.#closed.signal.aborted || changed();
    this.follow();
  }

  close() {
    this.#closed.abort();
  }

  /** Read whatever the server has that this page lacks, up to the end of the active turn. */
  follow(response = null) {
    if (!response && !this.run.id) return null;
    this.#reading ??= this.#readToEnd(response).finally(() => (this.#reading = null));
    return this.#reading;
  }

  /** Follow, if the list of runs shows that another tab or process has moved this one on. */
  catchUp(position) {
    if (!this.sending && position > Number.parseInt(this.#lastEventId ?? "0", 10)) this.follow();
  }

  /** Begin a turn. Resolves to whether the server took it. */
  async send(body) {
    if (this.sending) return false;
    this.sending = true;
    this.#report(null);
    try {
      await this.follow();
      const path = this.run.id ? runPath(this.run.id, "/continue") : "runs";
      const response = await request(path, { body, signal: this.#closed.signal });
      this.follow(response);
      return true;
    } catch (error) {
      this.sending = false;
      this.#report(error instanceof Refusal ? error.message : "The server did not answer.");
      return false;
    }
  }

  async stop() {
    try {
      await request(runPath(this.run.id, "/cancel"), { body: {} });
      this.follow();
    } catch (error) {
      this.#report(error instanceof Refusal ? error.message : "The server did not answer.");
    }
  }

  async #readToEnd(response) {
    const { signal } = this.#closed;
    const began = response !== null;
    for (let failures = 0; !signal.aborted; response = null) {
      try {
        const headers = this.#lastEventId ? { "Last-Event-ID": this.#lastEventId } : {};
        response ??= await request(runPath(this.run.id, "/events"), { headers, signal });
        if (failures > 0) this.#report(null);
        for await (const frame of readEvents(response)) {
          failures = 0;
          this.#take(frame);
        }
        if (began) this.sending = false;
        if (!this.run.active) return;
      } catch (error) {
        const final = error instanceof Refusal && error.status < 500 && error.status !== 429;
        if (final || !this.run.id) {
          this.sending = false;
          return this.#report(final ? error.message : "The connection was lost.");
        }
      }
      this.#report("The connection was lost. Reconnecting…");
      const delay = Math.min(200 * 2 ** failures++, MAX_RECONNECT_DELAY_MS);
      await new Promise((resolve) => setTimeout(resolve, delay));
    }
  }

  #take({ id, event }) {
    this.#lastEventId = id ?? this.#lastEventId;
    this.run.apply(event);
    this.sending &&= !this.run.active;
    if (CHANGES_WHAT_IS_SAVED.test(event.type)) {
      this.#savedIsStale = true;
      this.#loading ??= this.#loadSaved().finally(() => (this.#loading = null));
    }
    this.#changed();
  }

  async #loadSaved() {
    while (this.#savedIsStale) {
      this.#savedIsStale = false;
      const path = `page/${runPath(this.run.id)}`;
      // The reader of events reports a lost connection, and its next step loads this again.
      const saved = await getJson(path, { signal: this.#closed.signal }).catch(() => null);
      this.run.saved = saved ?? this.run.saved;
      this.#changed();
    }
  }

  #report(problem) {
    this.problem = problem;
    this.#changed();
  }
}
