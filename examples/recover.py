"""A payment goes through, and then the model's stream is cut. Continuing does not pay again.

Run it with `python examples/recover.py`. It needs no key.
"""

import anyio

from phaseo_async import Agent, AgentError, TextDelta, tool
from phaseo_async.testing import Call, Cut, FakeGateway

payments: list[int] = []


@tool
async def pay(cents: int) -> str:
    """Pay an invoice."""
    payments.append(cents)
    return "Paid"


async def main() -> None:
    model = FakeGateway(Call("pay", {"cents": 2500}), ["The invoice is", Cut()], "It is paid.")
    agent = Agent("accounts", client=model, tools=[pay])
    try:
        async for event in agent.stream("Pay the invoice."):
            if isinstance(event, TextDelta):
                print(event.delta, end="")
    except AgentError as error:
        print(f"\n{error.code}: {error} Next: {error.recovery}.")
        if not (error.retryable and error.result):
            raise
        result = await agent.continue_run(error.result)
        print(result.output)
    print(f"Payments made: {len(payments)}")


if __name__ == "__main__":
    anyio.run(main)
