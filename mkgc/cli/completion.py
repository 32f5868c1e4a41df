"""`mkgc completion`."""

from typing import Literal

from mkgc.cli.commands import app
from mkgc.errors import Exit


def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    print(app.generate_completion(shell=shell))
    return Exit.SUCCESS
