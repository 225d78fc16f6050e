"""One module for each command.

Each has `register(commands)`, which adds a parser and sets its `handler`: an async function that
takes the parsed arguments and returns an exit code. Extras are imported inside the handler.
"""

from argparse import ArgumentParser, _SubParsersAction
from typing import TypeAlias

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"
