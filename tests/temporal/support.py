import inspect

import anyio

from phaseo_async import ResponseReset, StepStarted, TextDelta

LEASE = 3
PATIENCE = 90


async def eventually(condition):
    """The first true value of a function, sync or async, of what other processes do."""
    with anyio.fail_after(PATIENCE):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await anyio.sleep(0.05)


async def reaches(store, run_id, status):
    """Wait as a bystander: unlike a `RemoteStream`, this never reminds Temporal of the run."""

    async def has_status():
        summary = await store.summary(run_id)
        return summary and summary.status == status

    await eventually(has_status)
    return await store.load(run_id)


def pending_ids(run):
    return [pending.call.id for pending in run.pause.pending_tool_calls]


def last_text(events):
    """What a reader that applies deltas and resets shows for the last step."""
    text = ""
    for event in events:
        if isinstance(event, ResponseReset | StepStarted):
            text = ""
        elif isinstance(event, TextDelta):
            text += event.delta
    return text
