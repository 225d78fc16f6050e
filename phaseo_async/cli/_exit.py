"""Exit codes. Scripts rely on them: docs/cli.md has the table."""

from enum import IntEnum

from .. import AgentConfigError, AgentConflictError, AgentError, AgentRunNotFoundError, RunStatus


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNFINISHED = 3
    CONFLICT = 4
    NOT_FOUND = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def exit_for_error(error: AgentError) -> Exit:
    if isinstance(error, AgentConflictError):
        return Exit.CONFLICT
    if isinstance(error, AgentRunNotFoundError) or error.code == "store_missing":
        return Exit.NOT_FOUND
    return Exit.USAGE if isinstance(error, AgentConfigError) else Exit.FAILED


def exit_for_status(status: RunStatus) -> Exit:
    if status in ("completed", "stopped"):
        return Exit.OK
    return Exit.FAILED if status in ("failed", "cancelled") else Exit.UNFINISHED
