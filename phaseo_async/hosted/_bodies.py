"""The bodies that define an agent and a session."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import pydantic_core

from .. import AgentConfigError, Message, Tool
from ._options import ToolLike, checked_name
from ._wire import Json

Environment = str | Mapping[str, Any] | None

_PART_TYPES = ("text", "image_url", "input_text", "input_image")


def agent_body(
    model: str | None,
    instructions: str | None,
    tools: Sequence[ToolLike],
    service_tier: str | None,
    extra: Mapping[str, Any] | None,
) -> Json:
    if not isinstance(instructions, str | None):
        raise AgentConfigError(f"instructions must be text, not {type(instructions).__name__}")
    body = {
        **settings(model, service_tier),
        "instructions": instructions,
        "tools": [_tool_body(tool) for tool in tools] or None,
    }
    return without_none(body) | mapping("The agent's extra fields", extra)


def settings(model: str | None, service_tier: str | None) -> Json:
    given = without_none({"model": model, "service_tier": service_tier})
    return {name: checked_name(name, value) for name, value in given.items()}


def environment_body(given: Environment, files: list[Json], *, inherits: bool) -> Json | None:
    if given is None and inherits and not files:
        return None
    body = {"type": given.strip()} if isinstance(given, str) else mapping("environment", given)
    body = {"type": "openai_hosted", **body}
    if not files:
        return body
    if body["type"] != "openai_hosted":
        raise AgentConfigError(f"files need an openai_hosted environment, not {body['type']!r}")
    return body | {"files": [*(body.get("files") or ()), *files]}


def spend_control(cents: int | None) -> Json | None:
    if cents is None:
        return None
    if isinstance(cents, bool) or not isinstance(cents, int) or cents < 1:
        raise AgentConfigError(f"spend_limit_cents must be a whole number above 0, not {cents!r}")
    return {"limit": cents}


def checked_metadata(given: Mapping[str, str] | None) -> dict[str, str]:
    metadata = mapping("metadata", given)
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise AgentConfigError("metadata must map text to text")
    return metadata


def check_input(value: Any) -> None:
    if value is None or (isinstance(value, str | list) and not _stripped(value)):
        raise AgentConfigError("A message cannot be empty. To go on without one, use attach().")


def first_message(value: Any) -> Message:
    """A session's first input, read as `Agent.run` reads its own."""
    check_input(value)
    if isinstance(value, str):
        return Message("user", value)
    if isinstance(value, list) and all(_is_part(part) for part in value):
        return Message("user", [_plain_part(part) for part in value])
    try:
        text = pydantic_core.to_json(value, indent=2, fallback=msgspec.to_builtins).decode()
    except (ValueError, TypeError) as error:
        raise AgentConfigError(f"The input does not encode as JSON: {error}") from None
    return Message("user", text)


def mapping(name: str, value: Any) -> Json:
    if not isinstance(value, Mapping | None):
        raise AgentConfigError(f"{name} must be a mapping, not {type(value).__name__}")
    return dict(value or {})


def without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _stripped(value: str | list[Any]) -> str | list[Any]:
    return value.strip() if isinstance(value, str) else value


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _PART_TYPES


def _plain_part(part: Json) -> Json:
    match part:
        case {"type": "text" | "input_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
    raise AgentConfigError(f"A {part['type']} part has no text or URL")


def _tool_body(tool: ToolLike) -> Json:
    if not isinstance(tool, Tool):
        return dict(tool)
    described = {"description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "name": tool.name, **described}
