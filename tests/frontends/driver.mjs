// Runs each line of stdin as the body of an async function, and prints what it returns.
// The tests' snippets see the real clients through the globals below.

import { createInterface } from "node:readline";

const AsyncFunction = (async () => {}).constructor;
const answer = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
let warnings = [];
console.warn = (...parts) => warnings.push(parts.join(" "));
console.error = () => {}; // The AG-UI client also logs the failures that it throws.

globalThis.until = async (condition) => {
  const deadline = Date.now() + 60_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
};

/** What `useChat` wraps, with plain state in place of React's. */
globalThis.openChat = async ({ version, api, id, user, ...options }) => {
  const ai = (globalThis.ai = await import(`ai${version}`));
  const state = {
    status: "ready",
    messages: options.messages ?? [],
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) =>
      (state.messages = state.messages.with(at, structuredClone(message))),
    snapshot: (value) => structuredClone(value),
  };
  const transport = new ai.DefaultChatTransport({ api, headers: { "x-user": user } });
  return new (class extends ai.AbstractChat {})({ ...options, id, state, transport });
};

globalThis.openThread = async ({ url, id, user }) => {
  const { HttpAgent } = await import("@ag-ui/client");
  const agent = new HttpAgent({ url, threadId: id, headers: { "x-user": user } });
  agent.events = [];
  agent.subscribe({ onEvent: ({ event }) => void agent.events.push(event) });
  agent.say = (content, options) => {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return agent.runAgent(options);
  };
  return agent;
};

for await (const line of createInterface({ input: process.stdin })) {
  const { source, values } = JSON.parse(line);
  warnings = [];
  try {
    const value = await new AsyncFunction(...Object.keys(values), source)(...Object.values(values));
    answer({ value, warnings });
  } catch (error) {
    answer({ error: String(error) });
  }
}
process.exit(0);
