// Talking to the service. The token travels in a header, so no other site can make it be sent.

import { parseJson } from "./format.js";

const TOKEN = "phaseo-async.token";

/** The server answered, and said no. Any other failure is the network's. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const setToken = (token) => localStorage.setItem(TOKEN, token);

export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest}`;

export async function request(path, { body, headers, signal } = {}) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${encodeURIComponent(localStorage.getItem(TOKEN) ?? "")}`,
      ...(body && { "Content-Type": "application/json" }),
      ...headers,
    },
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("locked"));
  const problem = await response.json().catch(() => null);
  throw new Refusal(response.status, problem?.error?.message ?? `HTTP ${response.status}`);
}

export const getJson = async (path, options) =>
  parseJson(await (await request(path, options)).text());

/** The `{id, event}` of each frame. `EventSource` can neither POST nor send a header. */
export async function* readEvents(response) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let frame = {};
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("id: ")) frame.id = line.slice(4);
      else if (line.startsWith("data: ")) frame.event = parseJson(line.slice(6));
      else if (line === "" && frame.event) {
        yield frame;
        frame = {};
      }
    }
  }
}
