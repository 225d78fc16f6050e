"""What tests share when they need a real program."""

import os
import socket

import pytest


def missing_service(reason):
    """Skip for want of a program, unless PHASEO_REQUIRE_SERVICES says that all are installed."""
    if os.environ.get("PHASEO_REQUIRE_SERVICES") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
