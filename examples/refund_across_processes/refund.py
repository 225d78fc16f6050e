"""One process asks for a refund and exits. Later, any other approves it, and it is paid once.

    python refund.py ask "Order 7 came broken"
    python refund.py approve RUN_ID CALL_ID

Runs are kept in runs.db and payments in payments.txt, both in the current folder. The model is
scripted, so no key is needed; remove `client=` to use a real one.
"""

import argparse
import getpass
import sys
from pathlib import Path

import anyio

from phaseo_async import Agent, AgentError, ToolContext, tool
from phaseo_async.stores import SQLiteStore
from phaseo_async.testing import Call, FakeGateway, RecordedRequest


class Payments:
    """Stands in for a payment provider. It pays whenever it is asked, so a repeat would show."""

    def refund(self, order_id: str, cents: int, *, key: str) -> None:
        with Path("payments.txt").open("a") as ledger:
            print(f"order={order_id!r} cents={cents} key={key}", file=ledger)


@tool(require_approval=True, cancellable=False, timeout=30)
def refund(ctx: ToolContext[Payments], order_id: str, cents: int) -> str:
    """Pay part or all of an order back."""
    # After a crash in here, the key is how to ask the provider whether the money left.
    ctx.context.refund(order_id, cents, key=ctx.idempotency_key)
    return f"Refunded {cents} cents"


def scripted_model(request: RecordedRequest) -> str | Call:
    if request.tool_results:
        return "Your refund is on its way."
    return Call("refund", {"order_id": "7", "cents": 2500})


agent = Agent(
    "support",
    instructions="Help with orders.",
    tools=[refund],
    context_type=Payments,
    client=FakeGateway(scripted_model, repeat=True),
    state=SQLiteStore("runs.db"),
)


async def act(command: argparse.Namespace) -> None:
    if command.name == "ask":
        result = await agent.run(command.message, context=Payments())
    else:
        result = await agent.continue_run(
            run_id=command.run_id,
            approvals=[command.call_id],
            decided_by=getpass.getuser(),
            context=Payments(),
        )
    if result.pause is None:
        print(result.text)
        return
    for pending in result.pause.pending_tool_calls:
        print(f"{pending.call.name}({pending.call.input}) is waiting. To allow it:")
        print(f"  python {sys.argv[0]} approve {result.run_id} {pending.call.id}")


def main() -> None:
    parser = argparse.ArgumentParser(description="A refund that waits for its approval.")
    commands = parser.add_subparsers(dest="name", required=True)
    commands.add_parser("ask").add_argument("message")
    approve = commands.add_parser("approve")
    approve.add_argument("run_id")
    approve.add_argument("call_id")
    try:
        anyio.run(act, parser.parse_args())
    except AgentError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
