"""The code in docs/page.md runs as it stands."""

import pytest

from tests.docs.pages import python_blocks, read
from tests.web.support import serving


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_app_takes_the_token_that_is_printed(capsys):
    [block] = python_blocks(read("page.md"))
    exec(compile(block, "page.md", "exec"), names := {})
    token = capsys.readouterr().out.strip().partition("#token=")[2]
    async with serving(names["app"]) as client:
        assert (await client.get("/")).headers["content-type"].startswith("text/html")
        about = await client.get("/page/agent", headers={"authorization": f"Bearer {token}"})
    assert about.json()["id"] == "helper"
