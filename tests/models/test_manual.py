"""The code in docs/models.md runs."""

from phaseo_async.models import GatewayClient
from tests.docs.pages import names, python_blocks, read, rows

PAGE = read("models.md")


def test_the_examples_run(capsys):
    for block in python_blocks(PAGE):
        exec(block, {})
    assert capsys.readouterr().out == "Hello\n"


def test_each_line_in_the_table_of_servers_makes_a_client(monkeypatch):
    monkeypatch.setenv("PHASEO_API_KEY", "key")
    lines = [names(row[1])[0] for row in rows(PAGE, "Server", "Client")]
    clients = [eval(line, {"GatewayClient": GatewayClient, "key": "key"}) for line in lines]
    assert len({client.base_url for client in clients}) == 11
