"""The tools of MCP servers, as ordinary tools. It needs the `mcp` extra."""

try:
    from ._server import MCPServer
except ImportError as error:
    raise ImportError(
        "phaseo_async.mcp needs the MCP SDK: pip install 'phaseo-async[mcp]'"
    ) from error

__all__ = ["MCPServer"]
