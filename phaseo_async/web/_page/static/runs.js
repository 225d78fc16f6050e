// The list of runs.

import { getJson, runPath } from "./api.js";
import { byId, el, list, setText } from "./dom.js";
import { describeStatus, when } from "./format.js";

export class RunList {
  #runs = new Map();
  #selected = null;
  #show = list(
    byId("runs"),
    (run) => this.#row(run),
    (run) => run.run_id,
  );

  constructor() {
    byId("older").onclick = () => this.#load(this.#newestFirst().at(-1).run_id);
  }

  get(id) {
    return this.#runs.get(id);
  }

  /** Load the newest runs again, and the selected one if it is older. */
  async refresh() {
    const id = this.#selected;
    const newest = await this.#load(null);
    if (!id || newest.some((run) => run.run_id === id)) return;
    this.#runs.set(id, { ...this.#runs.get(id), ...(await getJson(runPath(id))) });
    this.#show(this.#newestFirst());
  }

  select(id) {
    this.#selected = id;
    this.#show(this.#newestFirst());
  }

  async #load(before) {
    const { runs, next } = await getJson(
      `page/runs?${new URLSearchParams(before ? { before } : {})}`,
    );
    if (before || this.#runs.size === 0) byId("older").hidden = !next;
    for (const run of runs) this.#runs.set(run.run_id, run);
    byId("no-runs").hidden = this.#runs.size > 0;
    this.#show(this.#newestFirst());
    return runs;
  }

  #newestFirst() {
    return [...this.#runs.values()].sort(
      (a, b) => Date.parse(b.created_at) - Date.parse(a.created_at),
    );
  }

  #row({ run_id: id, created_at: created }) {
    const [name, status] = [el("span.title"), el("span.state")];
    const link = el(
      "a",
      { href: `#${new URLSearchParams({ run: id })}` },
      name,
      el("span.meta", {}, status, el("time", { dateTime: created }, when(created))),
    );
    const update = (run) => {
      const [label, tone] = describeStatus(run.interrupted ? "suspended" : run.status);
      status.dataset.tone = tone;
      setText(status, label);
      setText(name, run.title || id);
      link.ariaCurrent = id === this.#selected ? "page" : null;
    };
    return { node: el("li", {}, link), update };
  }
}
