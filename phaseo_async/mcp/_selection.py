"""Which of a server's tools an agent gets, and under what names."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from mcp import types

from .. import AgentConfigError

Filter = Collection[str] | Callable[[types.Tool], object]

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64
_DIGEST_CHARS = 8


def matching(option: str, wanted: Filter, listing: Sequence[types.Tool]) -> set[str]:
    """The names that a filter picks. One that the server lacks is an error, never skipped."""
    if callable(wanted):
        return {tool.name for tool in listing if wanted(tool)}
    if isinstance(wanted, str) or not isinstance(wanted, Collection):
        raise AgentConfigError(f"{option} must be a list of tool names or a function")
    offered = {tool.name for tool in listing}
    for name in wanted:
        if name not in offered:
            raise AgentConfigError(
                f"{option} names the tool {name!r}, which the server does not have. "
                f"It has: {sorted(offered)!r:.1000}",
                recovery="fix_setup",
            )
    return set(wanted)


def named(
    tools: Sequence[types.Tool], prefix: str, rename: Mapping[str, str]
) -> dict[str, types.Tool]:
    """The tools by the names that a model sees."""
    by_name: dict[str, types.Tool] = {}
    for tool in tools:
        name = rename.get(tool.name) or _legal(prefix + tool.name)
        if name in by_name:
            raise AgentConfigError(
                f"The tools {by_name[name].name!r} and {tool.name!r} would both be called "
                f"{name!r}. Use rename or exclude for one of them."
            )
        by_name[name] = tool
    return by_name


def _legal(name: str) -> str:
    """A name that every provider accepts. It depends on nothing else, as saved runs hold it."""
    legal = _ILLEGAL.sub("_", name)
    if not legal[:1].isalpha() and legal[:1] != "_":
        legal = f"_{legal}"
    if len(legal) <= _LONGEST_NAME:
        return legal
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
    return f"{legal[: _LONGEST_NAME - _DIGEST_CHARS - 1]}_{digest}"
