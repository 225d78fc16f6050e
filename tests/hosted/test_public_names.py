"""Hosted sessions are built as a user's extension would be."""

import ast
import importlib
import re
from importlib.util import resolve_name
from pathlib import Path

from phaseo_async import hosted


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level > 1:
            name = resolve_name("." * node.level + (node.module or ""), hosted.__name__)
            exported = getattr(importlib.import_module(name), "__all__", ())
            yield from (alias.name for alias in node.names if alias.name not in exported)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield from re.findall("^_[a-z].*", node.attr)


def test_only_public_names_are_used():
    sample = "from ..models.pool import Pool\nstream._host"
    assert list(private_uses(sample)) == ["Pool", "_host"]
    paths = Path(hosted.__file__).parent.glob("*.py")
    assert [name for path in paths for name in private_uses(path.read_text())] == []
