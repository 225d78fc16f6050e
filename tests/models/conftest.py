from functools import partial

import pytest

from .support import read_from_socket


@pytest.fixture(params=["httpx", "aiohttp"])
def receive(request):
    """`receive(api, body)` reads those bytes from a socket, on each transport."""
    return partial(read_from_socket, request.param)
