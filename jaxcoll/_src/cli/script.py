"""`jaxcoll run`: a script that knows nothing of jaxcoll, as `python` would run it."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxcoll


def why_not_runnable(words: Sequence[str], is_module: bool) -> str | None:
    if not words:
        return "name a script"
    if not is_module and not Path(words[0]).exists():
        return f"there is no file {words[0]!r}"
    return None


def run(words: Sequence[str], is_module: bool) -> None:
    jaxcoll.enable()
    sys.argv[:] = words
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(words[0]).resolve().parent)
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
