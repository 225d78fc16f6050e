"""Imported by the process that workers are forked from, so that none pays for lazy imports."""

import os
from pathlib import Path

import anyio

from tests.durability.shop import Shop

anyio.run(Shop("memory", Path(os.devnull)).start)
