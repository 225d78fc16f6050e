"""What the loop's tests share."""

import asyncio
import json

import anyio
import sniffio

from phaseo_async import AgentError, ModelRetry, RunResult, TerminalEvent, tool

NO_RETRY = ModelRetry(max_retries=0)
QUICK_RETRY = ModelRetry(backoff=0)
PATIENCE = 30


class Saves:
    """A state accessor that keeps every save, each through JSON."""

    def __init__(self, delay=0.0, fail=lambda result: False):
        self.history = []
        self.delay = delay
        self.fail = fail

    @property
    def status(self):
        return self.history[-1].status if self.history else None

    async def load(self, run_id):
        return next((r for r in reversed(self.history) if r.run_id == run_id), None)

    async def save(self, result):
        await anyio.sleep(self.delay)
        if self.fail(result):
            raise OSError("disk on fire")
        self.history.append(RunResult.from_json(result.to_json()))


class Hanging:
    """A tool that never returns, and remembers what became of it."""

    def __init__(self, **options):
        self.started = 0
        self.cancelled = 0

        @tool(**options)
        async def hang() -> str:
            self.started += 1
            try:
                await anyio.sleep_forever()
            finally:
                self.cancelled += 1

        self.tool = hang


def counting(name, result="ok", **options):
    """A tool, and the list of the arguments that it was called with."""
    calls = []

    async def run(n: int = 0):
        calls.append(n)
        return result

    return tool(run, name=name, **options), calls


async def collect(stream):
    """The events, and the error that followed them. Checks what holds for every call."""
    events, error = [], None
    try:
        async for event in stream:
            events.append(event)
    except AgentError as raised:
        error = raised
    if events:
        check_shape(events)
        assert (error is not None) == (events[-1].type == "run.failed")
    return events, error


def check_shape(events):
    assert [e for e in events if isinstance(e, TerminalEvent)] == events[-1:]
    open_step = None
    for event in events:
        if event.type == "step.started":
            assert open_step is None
            open_step = event.step_index
        elif event.type in ("step.completed", "step.failed", "step.cancelled"):
            assert open_step == event.step_index
            open_step = None
    assert open_step is None


def types(events):
    """The types of the events, less deltas and items."""
    return [e.type for e in events if not e.type.endswith((".delta", ".item"))]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def error_of(request, call_id):
    return json.loads(request.tool_results[call_id])["error"]


def pending_ids(result):
    return [pending.call.id for pending in result.pause.pending_tool_calls]


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110 (the condition has no event)
            await anyio.sleep(0.002)


def task_names():
    if sniffio.current_async_library() == "asyncio":
        return [task.get_name() for task in asyncio.all_tasks()]
    return [task.name for task in anyio.get_running_tasks()]


def our_tasks():
    ours = ("phaseo_async", "tool ", "lease", "on_event", "cancel_on")
    return [name for name in task_names() if name and name.startswith(ours)]
