// The conversation: what was said, thought and called, turn by turn.

import { callCard } from "./call.js";
import { el, list, setText } from "./dom.js";
import { plain } from "./format.js";

/** Returns the function that brings `parent` up to date with the session's run. */
export function chatView(parent, session) {
  const showTurns = list(parent, () => turnView(session));
  return () => showTurns(session.run.turns);
}

function turnView(session) {
  const { run } = session;
  const said = el("p.said");
  const steps = el("div.steps");
  const ending = el("div.ending");
  const showSteps = list(steps, () => stepView(session));
  const showEnding = list(ending, (event) => endingView(event, session));
  return {
    node: el("article.turn", {}, said, steps, ending),
    update(turn) {
      setText(said, run.saved.inputs[turn.timestamp] ?? "");
      showSteps(turn.steps);
      showEnding(turn.ending ? [turn.ending] : []);
    },
  };
}

function stepView(session) {
  const { run } = session;
  const thought = el("p");
  const reasoning = el("details.reasoning", {}, el("summary", {}, "Reasoning"), thought);
  const retry = el("p.retry");
  const text = el("p.text");
  const calls = el("div.calls");
  const showCalls = list(calls, (call) => callCard(call, session));
  const node = el("section.step", {}, reasoning, retry, text, calls);
  let wasThinking = false;
  return {
    node,
    update(step) {
      const live = run.active && step === run.turn.steps.at(-1) && !step.answered;
      setText(thought, step.reasoning);
      setText(text, step.text);
      setText(retry, live && step.retry ? `Try ${step.retry.attempt} failed. Trying again…` : "");
      const thinking = live && !step.text && step.calls.length === 0;
      if (thinking !== wasThinking) reasoning.open = wasThinking = thinking;
      reasoning.hidden = !thought.textContent;
      node.classList.toggle("live", live);
      showCalls(step.calls);
    },
  };
}

function endingView(event, session) {
  const node = el("div.notice");
  const actions = el("div.actions");
  const button = (label, body) =>
    el("button.button", { type: "button", onclick: () => session.send(body) }, label);
  if (event.status === "failed") {
    node.classList.add("bad");
    const { code, recovery } = event.error_details ?? {};
    const facts = [code, recovery && `recovery: ${recovery}`].filter(Boolean).join(" · ");
    node.append(el("div", {}, el("p", {}, event.error), el("code", {}, facts)));
    actions.append(button("Try again", {}));
  } else if (event.status === "cancelled" || event.status === "suspended") {
    node.append(
      el("p", {}, event.status === "cancelled" ? "Stopped." : "The run was interrupted."),
    );
    actions.append(button("Continue", {}));
  } else if (event.status === "stopped") {
    node.append(el("p", {}, `A stop condition matched: ${event.stop_reason}`));
  } else if (event.pause?.kind === "human_review") {
    const { reason, payload } = event.pause;
    node.classList.add("wait");
    node.append(
      el("div", {}, el("p", {}, reason), payload != null && el("pre", {}, plain(payload))),
    );
    const accept = button("Accept", { accept: true, step_index: event.step_index });
    actions.append(el("span.hint", {}, "Reply below, or"), accept);
  }
  node.hidden = node.childElementCount === 0;
  node.append(actions);
  return { node, update: () => (actions.hidden = event !== session.run.turn.ending) };
}
