"""Where runs are kept: in memory, in a SQLite file or in Postgres."""

from .memory import MemoryStore
from .protocol import RunSummary, StateAccessor, Store
from .replay import Replay

__all__ = [
    "MemoryStore",
    "Replay",
    "RunSummary",
    "StateAccessor",
    "Store",
]
