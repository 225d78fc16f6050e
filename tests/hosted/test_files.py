import threading

import anyio
import pytest

from phaseo_async import AgentConfigError, AgentStateError
from phaseo_async.hosted import AgentHostedError, HostedFile
from phaseo_async.testing import HttpError, Wait

from .support import sent

pytestmark = pytest.mark.anyio

LIMITED = HttpError(429, code="files_api_rate_limit_exceeded")


def some(count):
    return [HostedFile(f"{n}.txt", "x") for n in range(count)]


async def most_at_once(fake, session):
    go, before = threading.Event(), len(sent(fake, "add_file"))
    fake.fail("add_file", *[Wait(go)] * 6)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.add_files, some(6))
        await fake.wait_until(lambda: len(sent(fake, "add_file")) > before)
        await anyio.sleep(0.2)
        count = len(sent(fake, "add_file")) - before
        go.set()
    return count


async def test_every_kind_of_file_arrives(fake, client, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"\xff\r\n")
    session = await client.create_session(model="m", files=[tmp_path / "a.csv"])
    await session.add_files([HostedFile("d/é.txt", "é"), HostedFile("/workspace/b", file_id="f")])
    assert fake.files == {
        "/workspace/a.csv": b"\xff\r\n",
        "/workspace/d/é.txt": "é".encode(),
        "/workspace/b": "f",
    }


async def test_the_apis_own_objects_are_files_too(fake, session):
    inline = {"type": "inline", "path": "/workspace/a", "data": "aGk=\n"}
    await session.add_files([inline, {"type": "file_id", "path": "/workspace/b", "file_id": "f"}])
    assert fake.files == {"/workspace/a": b"hi", "/workspace/b": "f"}
    for mistake, complaint in ((inline | {"data": "hi!"}, "base64"), ({"path": "a"}, "A file is")):
        with pytest.raises(AgentConfigError, match=complaint):
            await session.add_files([mistake])


async def test_a_few_go_at_once_and_fewer_after_the_limit_is_hit(fake, session):
    assert await most_at_once(fake, session) <= 4
    fake.fail("add_file", LIMITED, LIMITED)
    await session.add_files(some(1))
    assert await most_at_once(fake, session) == 1
    assert len(fake.files) == 6


async def test_a_failure_says_which_files_got_there(fake, session):
    fake.fail("add_file", None, HttpError(400, code="invalid_request_error"))
    with pytest.raises(AgentHostedError) as caught:
        await session.add_files(some(200))
    assert sorted(caught.value.details["attached"]) == sorted(fake.files)
    assert (caught.value.session_id, 0 < len(fake.files) < 199) == (session.id, True)


@pytest.mark.parametrize("path", ["/etc/passwd", "../x", "/workspace", "/workspaces/x", "", "a\nb"])
def test_a_path_outside_the_workspace_is_refused(path):
    with pytest.raises(AgentConfigError, match="inside /workspace"):
        HostedFile(path, b"")


async def test_other_mistakes_are_refused(fake, client, session):
    with pytest.raises(AgentConfigError, match="either data"):
        HostedFile("a")
    with pytest.raises(AgentConfigError, match="Two files"):
        await session.add_files(["one/a.txt", "two/a.txt"])
    fake.add("Hello")
    bare = await client.create_session(model="m", environment="none", input="Hi")
    with pytest.raises(AgentStateError, match="no environment"):
        await bare.add_files(some(1))
