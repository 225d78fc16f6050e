"""A shop in which customers chat about their orders, and only staff can approve a refund.

PHASEO_API_KEY=... uvicorn --factory examples.shop.shop:create_app
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from phaseo_async import Agent, ModelClient, RunResult, ToolContext, tool
from phaseo_async.stores import SQLiteStore
from phaseo_async.web import Action, AgentService, Refusal

# Stand-ins for your own sign-in.
USERS_BY_TOKEN = {
    "customer-1-token": "customer-1",
    "customer-2-token": "customer-2",
    "staff-token": "staff-1",
}
STAFF = {"staff-1"}


@dataclass
class Order:
    customer: str
    item: str
    cents: int
    refunds: dict[str, int] = field(default_factory=dict)
    """Cents by idempotency key, as a payment provider keeps them."""

    @property
    def refundable_cents(self) -> int:
        return self.cents - sum(self.refunds.values())


@dataclass
class Customer:
    """The context of a run: what its tools may see."""

    id: str
    all_orders: dict[str, Order]

    def order(self, order_id: str) -> Order:
        order = self.all_orders.get(order_id)
        if order is None or order.customer != self.id:
            raise LookupError(f"This customer has no order {order_id}")
        return order


@tool
async def find_order(ctx: ToolContext[Customer], order_id: str) -> dict[str, Any]:
    """Look one of the customer's orders up by its number."""
    order = ctx.context.order(order_id)
    return {"item": order.item, "refundable_cents": order.refundable_cents}


@tool(require_approval=True, idempotent=True, cancellable=False, timeout=30)
async def refund(
    ctx: ToolContext[Customer], order_id: str, cents: Annotated[int, Field(gt=0)]
) -> str:
    """Pay part or all of an order back."""
    order = ctx.context.order(order_id)
    if ctx.idempotency_key not in order.refunds:
        if cents > order.refundable_cents:
            raise ValueError(f"Only {order.refundable_cents} cents can be refunded")
        order.refunds[ctx.idempotency_key] = cents
    return f"Refunded {cents} cents"


def authenticate(request: Request) -> str | None:
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    return USERS_BY_TOKEN.get(token)


def authorize(caller: str, action: Action, run: RunResult[Any] | None) -> bool:
    is_owner = run is not None and run.owner == caller
    if action == "decide":
        return caller in STAFF and not is_owner  # Nobody approves their own refund.
    return is_owner or caller in STAFF


def create_app(client: ModelClient | None = None, database: str = "shop.db") -> FastAPI:
    orders = {"7": Order("customer-1", "Teapot", 2400), "8": Order("customer-2", "Kettle", 5900)}
    store = SQLiteStore(database)
    agent = Agent(
        "support",
        instructions="Help the customer with their orders. Look an order up before a refund.",
        tools=[find_order, refund],
        context_type=Customer,
        on_tool_error="return-to-model",
        client=client,
        state=store,
    )
    service = AgentService(
        agent,
        authenticate=authenticate,
        authorize=authorize,
        # The owner, not the caller: when staff approve, the tools still act for the customer.
        context=lambda request, owner: Customer(owner, orders),
        max_runs_per_caller=5,
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with store, service:
            yield
        await agent.aclose()

    app = FastAPI(title="Shop", lifespan=lifespan)
    app.state.orders = orders
    app.mount("/support", service)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        """The routes below then refuse with the same body as the service's own."""
        return refusal.response()

    @app.get("/staff/refunds")
    async def waiting_refunds(request: Request) -> list[dict[str, Any]]:
        """The newest refunds that wait for a decision."""
        page = await service.list(request, all=True, status="waiting_for_human")
        runs = [await service.load(request, summary["run_id"]) for summary in page["runs"]]
        return [
            {
                "run_id": run.run_id,
                "call_id": waiting.call.id,
                "customer": run.owner,
                "refund": waiting.call.input,
            }
            for run in runs
            if run.pause
            for waiting in run.pause.pending_tool_calls
        ]

    @app.post("/orders/{order_id}/problem")
    async def report_problem(request: Request, order_id: int) -> Response:
        """Start a chat from an order's page."""
        return await service.start(request, f"I have a problem with order {order_id}.")

    return app
