// Wires the page together. The address names the run, so a refresh returns to it.

import { getJson, setToken } from "./api.js";
import { chatView } from "./chat.js";
import { byId, setText } from "./dom.js";
import { describeStatus } from "./format.js";
import { RunList } from "./runs.js";
import { Session } from "./session.js";
import { timelineView } from "./timeline.js";

const POLL_MS = 3000;
const TICK_MS = 200;
const DRAFT = "phaseo-async.draft";

const [message, scroller, locked] = ["message", "scroller", "locked"].map(byId);
const runs = new RunList();
let session = null;
let views = [];
let drawing = false;
let listedAs = null;

const inAddress = (name) => new URLSearchParams(location.hash.slice(1)).get(name);
const addressOf = (run) => `#${new URLSearchParams(run ? { run } : {})}`;

async function start() {
  const token = inAddress("token");
  if (token) {
    setToken(token);
    history.replaceState(null, "", addressOf(inAddress("run")));
  }
  const about = await getJson("page/agent").catch(() => null);
  byId("refused").hidden = Boolean(about) || !byId("token").value;
  if (about) {
    locked.close();
    document.title = `${about.id} · phaseo-async`;
    setText(byId("agent"), about.id);
    setText(byId("suggestion"), about.suggestion ?? "");
    byId("suggestion").hidden = !about.suggestion;
  }
  open(inAddress("run"));
}

function open(runId) {
  session?.close();
  byId("chat").replaceChildren();
  byId("timeline").replaceChildren();
  session = new Session(runId, redraw);
  views = [chatView(byId("chat"), session), timelineView(byId("timeline"), session.run)];
  listedAs = null;
  showPanel("chat");
  draw();
}

function redraw() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(draw);
}

function draw() {
  drawing = false;
  const { run, problem, sending } = session;
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  for (const view of views) view();

  const [label, tone] = describeStatus(run.status);
  const waitsForCalls = run.pause?.pending_tool_calls?.length > 0;
  setText(byId("status"), label ?? "");
  setText(byId("run-id"), run.id ?? "");
  setText(byId("problem"), problem ?? "");
  byId("status").dataset.tone = tone;
  byId("status").hidden = !run.status;
  byId("problem").hidden = !problem;
  byId("welcome").hidden = Boolean(run.id);
  byId("stop").hidden = !run.active;
  byId("send").hidden = run.active;
  byId("send").disabled = sending || waitsForCalls;
  byId("chat").ariaBusy = run.active;
  message.placeholder = waitsForCalls ? "Answer the call above to go on" : "Send a message";
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;

  if (listedAs !== `${run.id} ${run.status}`) {
    listedAs = `${run.id} ${run.status}`;
    if (run.id && !inAddress("run")) history.replaceState(null, "", addressOf(run.id));
    runs.select(run.id);
    poll();
  }
}

async function poll() {
  if (locked.open) return;
  await runs.refresh().catch(() => {}); // The next poll tries again.
  const listed = runs.get(session.run.id);
  if (listed) session.catchUp(Number(listed.last_event_id));
}

async function say(text) {
  if (!text.trim() || session.run.active || byId("send").disabled) return;
  const taken = await session.send(session.run.id ? { human_input: text } : { input: text });
  if (taken && message.value.startsWith(text)) setDraft(message.value.slice(text.length));
  scroller.scrollTop = scroller.scrollHeight;
}

function setDraft(text) {
  if (message.value !== text) message.value = text;
  sessionStorage.setItem(DRAFT, text);
}

function showPanel(name) {
  document.body.dataset.panel = name;
  for (const tab of document.querySelectorAll(".tabs button"))
    tab.ariaPressed = tab.dataset.panel === name;
}

message.value = sessionStorage.getItem(DRAFT) ?? "";
message.oninput = () => setDraft(message.value);
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  say(message.value);
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  say(message.value);
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  setToken(
    byId("token")
      .value.trim()
      .replace(/^.*#token=/, ""),
  );
  start();
};
byId("suggestion").onclick = () => say(byId("suggestion").textContent).then(() => message.focus());
byId("stop").onclick = () => session.stop().then(() => message.focus());
byId("new-run").onclick = () => {
  showPanel("chat");
  message.focus();
};
byId("runs").onclick = () => showPanel("chat");
for (const tab of document.querySelectorAll(".tabs button"))
  tab.onclick = () => showPanel(tab.dataset.panel);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && session?.run.active) session.stop();
});
addEventListener("locked", () => locked.open || locked.showModal());
addEventListener("hashchange", () => (inAddress("token") ? start() : open(inAddress("run"))));

await start();
setInterval(() => document.hidden || poll(), POLL_MS);
setInterval(() => session.run.active && redraw(), TICK_MS);
