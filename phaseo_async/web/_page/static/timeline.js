// Where a run's time, tokens and money went. Each turn has its own scale, so waits for people
// do not flatten the rest.

import { el, list, setText } from "./dom.js";
import { count, dollars, duration } from "./format.js";

/** Returns the function that brings `parent` up to date with `run`. */
export function timelineView(parent, run) {
  const [time, tokens, cost] = [el("dd"), el("dd"), el("dd")];
  const total = (name, value) => el("div", {}, el("dt", {}, name), value);
  const totals = el(
    "dl.totals",
    {},
    total("Time", time),
    total("Tokens", tokens),
    total("Cost", cost),
  );
  const empty = el("p.hint", {}, "Steps, retries and tools appear here as they happen.");
  const turns = el("div");
  const endOf = (turn) =>
    turn === run.turn && run.active ? Math.max(Date.now(), turn.latest) : turn.latest;
  const showTurns = list(turns, () => turnView(run, endOf));
  parent.append(totals, empty, turns);
  return () => {
    totals.hidden = run.turns.length === 0;
    empty.hidden = !totals.hidden;
    setText(time, duration(run.turns.reduce((sum, turn) => sum + endOf(turn) - turn.start, 0)));
    setText(tokens, count(run.saved.usage.total_tokens ?? 0));
    setText(cost, run.saved.usage.cost ? dollars(run.saved.usage.cost) : "–");
    showTurns(run.turns);
  };
}

function turnView(run, endOf) {
  const [name, took, steps] = [el("span"), el("span"), el("div")];
  const showSteps = list(
    steps,
    () => stepView(run),
    (group) => group.index,
  );
  return {
    node: el("section.lap", {}, el("h3", {}, name, took), steps),
    update(turn) {
      const scale = { start: turn.start, end: endOf(turn) };
      setText(name, `Turn ${turn.index + 1}`);
      setText(took, duration(scale.end - scale.start));
      const groups = Map.groupBy(turn.spans, (span) => span.step);
      const began = (index) => turn.steps.some((step) => step.index === index);
      showSteps(
        [...groups].map(([index, spans]) => ({ index, spans, scale, began: began(index) })),
      );
    },
  };
}

function stepView(run) {
  const [name, usage, rows] = [el("span"), el("span"), el("ol")];
  const showSpans = list(rows, spanView, (row) => row.span);
  return {
    node: el("div.stage", {}, el("h4", {}, name, usage), rows),
    update({ index, spans, scale, began }) {
      const used = (began && run.saved.steps[index]?.usage) || {};
      const tokens = `${count(used.input_tokens ?? 0)} in · ${count(used.output_tokens ?? 0)} out`;
      setText(name, `Step ${index + 1}${began ? "" : ", continued"}`);
      setText(
        usage,
        [used.total_tokens && tokens, used.cost && dollars(used.cost)].filter(Boolean).join(" · "),
      );
      showSpans(spans.map((span) => ({ span, scale })));
    },
  };
}

function spanView() {
  const [label, bar, took] = [el("span.label"), el("span.bar"), el("span.took")];
  const node = el("li.span", {}, label, el("span.track", {}, bar), took);
  return {
    node,
    update({ span, scale }) {
      const [start, end] = [span.start, span.end ?? scale.end].map((at) => Math.min(at, scale.end));
      const share = (ms) => `${(100 * ms) / Math.max(scale.end - scale.start, 1)}%`;
      node.dataset.tone = span.tone;
      node.title = [span.label, span.note].filter(Boolean).join(": ");
      bar.style.setProperty("--from", share(start - scale.start));
      bar.style.setProperty("--length", share(end - start));
      setText(label, span.tone === "bad" ? `${span.label} ✕` : span.label);
      setText(took, duration(end - start));
    },
  };
}
