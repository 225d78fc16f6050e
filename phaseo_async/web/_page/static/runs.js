// The list of runs.

import { getJson } from "./api.js";
import { byId, el, list, setText } from "./dom.js";
import { describeStatus, when } from "./format.js";

export class RunList {
  #runs = new Map();
  #selected = null;
  #show = list(byId("runs"), (run) => this.#row(run), (run) => run.run_id);

  constructor() {
    byId("older").onclick = () => this.#load(this.#newestFirst().at(-1).run_id);
  }

  get(id) {
    return this.#runs.get(id);
  }

  refresh() {
    return this.#load(null);
  }

  select(id) {
    this.#selected = id;
    this.#show(this.#newestFirst());
  }

  async #load(before) {
    const { runs, next } = await getJson(`page/runs?${new URLSearchParams(before ? { before } : {})}`);
    if (before || this.#runs.size === 0) byId("older").hidden = !next;
    for (const run of runs) this.#runs.set(run.run_id, run);
    byId("no-runs").hidden = this.#runs.size > 0;
    this.#show(this.#newestFirst());
  }

  #newestFirst() {
    return [...this.#runs.values()].sort((a, b) => Date.parse(b.created_at) - Date.parse(a.created_at));
  }

  #row({ run_id: id, title, created_at: created }) {
    const status = el("span.state");
    const link = el(
      "a",
      { href: `#${new URLSearchParams({ run: id })}` },
      el("span.title", {}, title || id),
      el("span.meta", {}, status, el("time", { dateTime: created }, when(created))),
    );
    const update = (run) => {
      const [label, tone] = describeStatus(run.interrupted ? "suspended" : run.status);
      status.dataset.tone = tone;
      setText(status, label);
      link.ariaCurrent = id === this.#selected ? "page" : null;
    };
    return { node: el("li", {}, link), update };
  }
}
