"""Sessions on OpenAI's hosted Agents API, with local tools and the whole recovery procedure."""

from ._client import HostedClient
from ._effects import ToolUse, failed_tools
from ._errors import AgentHostedError
from ._files import HostedFile
from ._follow_up import FollowUp
from ._session import HostedSession
from ._wire import HostedTurn

__all__ = [
    "AgentHostedError",
    "FollowUp",
    "HostedClient",
    "HostedFile",
    "HostedSession",
    "HostedTurn",
    "ToolUse",
    "failed_tools",
]
