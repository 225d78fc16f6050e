"""The code in docs/cli.md runs as it stands."""

from phaseo_async.testing import FakeGateway
from tests.docs.pages import python_blocks, read


def test_the_agent_chats_with_its_context(cli):
    [block] = python_blocks(read("cli.md"))
    (cli.folder / "shop.py").write_text(block)
    arguments = block.splitlines()[0].partition("phaseo-async")[2].split()
    with FakeGateway("Hi there") as fake, fake.serve() as url:
        cli.env |= {"PHASEO_BASE_URL": url, "PHASEO_API_KEY": "key"}
        assert "Hi there" in cli(*arguments, typed="Hello").stdout
