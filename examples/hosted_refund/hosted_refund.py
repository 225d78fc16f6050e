"""A refund through a hosted session that loses a reply, a stream and a turn, and pays once.

python examples/hosted_refund/hosted_refund.py           # against a fake; needs no key
python examples/hosted_refund/hosted_refund.py MODEL     # against OpenAI, with OPENAI_API_KEY
"""

import sys

import anyio

from phaseo_async import RunResult, RunStream, TextDelta, tool
from phaseo_async.hosted import FollowUp, HostedClient
from phaseo_async.testing import Call, Cut, FakeHostedService, HostedFailure, HttpError

payments: list[int] = []


@tool(require_approval=True, cancellable=False, timeout=30)
async def refund(order_id: str, cents: int) -> str:
    """Pay part or all of an order back."""
    payments.append(cents)
    return f"Refunded {cents} cents of order {order_id}."


def report(follow_up: FollowUp) -> None:
    done = [use.name for use in follow_up.effects if use.status == "completed"]
    print(f"[the turn failed with {follow_up.error.code}; already done: {', '.join(done)}]")


async def show(stream: RunStream[str]) -> RunResult[str]:
    async for event in stream:
        if isinstance(event, TextDelta):
            print(event.delta, end="", flush=True)
    print()
    return await stream.result()


async def main(client: HostedClient, model: str) -> None:
    async with client:
        session = await client.create_session(
            model=model, instructions="Help with orders.", tools=[refund], on_follow_up=report
        )
        try:
            result = await show(session.stream("Order 7 came broken. It cost $25."))
            while result.pause:
                calls = [pending.call for pending in result.pause.pending_tool_calls]
                for call in calls:
                    print(f"[approving {call.name} {call.input}]")
                result = await show(session.continue_stream(approvals=[c.id for c in calls]))
        finally:
            await session.delete()
    print(f"Payments made: {len(payments)}")


def troubled_service() -> FakeHostedService:
    pay = Call("refund", {"order_id": "7", "cents": 2500})
    fake = FakeHostedService(
        ["Sorry to hear", Cut(), " that.", pay, HostedFailure("server_overloaded")],
        "Your $25 is on its way.",
    )
    return fake.fail("submit", HttpError(500, code="internal_error"), accepted=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        anyio.run(main, HostedClient(), sys.argv[1])
    else:
        with troubled_service().serve() as url:
            anyio.run(main, HostedClient(base_url=url), "any-model")
