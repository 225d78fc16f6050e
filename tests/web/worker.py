"""The app that tests/web/test_workers.py runs under the uvicorn command."""

import os
from pathlib import Path

import anyio

from phaseo_async import Agent, tool
from phaseo_async.models import GatewayClient
from phaseo_async.stores import PostgresStore, SQLiteStore
from phaseo_async.web import AgentService, owner_only


def create_app():
    folder, location = Path(os.environ["WORKER_FOLDER"]), os.environ["WORKER_STORE"]

    def effect(name):
        with (folder / "effects").open("a") as effects:
            print(name, file=effects)

    @tool(require_approval=True)
    async def refund() -> str:
        effect("refund")
        return "paid"

    @tool
    async def ship() -> str:
        effect("ship")
        while not (folder / "go").exists():  # noqa: ASYNC110
            await anyio.sleep(0.01)
        return "shipped"

    kind = PostgresStore if location.startswith("postgres") else SQLiteStore
    agent = Agent(
        "shop",
        client=GatewayClient(base_url=os.environ["WORKER_MODEL"]),
        state=kind(location, lease=float(os.environ["WORKER_LEASE"])),
        tools=[refund, ship],
    )
    return AgentService(
        agent, authenticate=lambda request: request.headers.get("x-user"), authorize=owner_only
    )
