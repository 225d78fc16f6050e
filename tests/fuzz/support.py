"""What every target demands."""

from contextlib import contextmanager

from phaseo_async import AgentError, RunResult, decode_event, encode_event

# The library wraps an exception that it did not foresee. Here that counts as one that escaped.
_WRAPPED = ("unexpected_error", "client_failed", "store_failed")


@contextmanager
def typed_errors_only(*allowed):
    try:
        yield
    except AgentError as error:
        if error.code in _WRAPPED and error.code not in allowed:
            raise error.__cause__ or error from None
        AgentError.from_details(error.to_details())


async def consume(stream):
    """Read a turn as a web service does, and give its result whether or not it failed."""
    with typed_errors_only():
        async for event in stream:
            assert decode_event(encode_event(event)).type == event.type
    try:
        return await stream.result()
    except AgentError as error:
        return error.result


def check_it_reloads(result):
    copy = RunResult.from_json(result.to_json())
    assert (copy.status, len(copy.items)) == (result.status, len(result.items))
