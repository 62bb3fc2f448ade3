"""Buffers that nobody freed and messages that nobody received, as a rerun notebook cell leaves."""

import contextlib
from typing import NamedTuple

from jaxcoll import _native
from jaxcoll._src.memory import buffers, launches


class Message(NamedTuple):
    """`sender` and `receiver` are device ids."""

    sender: int
    receiver: int
    tag: int
    type: str
    nbytes: int


class Leftovers(NamedTuple):
    buffers: list[buffers.SymmetricBuffer]
    messages: list[Message]


def leftovers() -> Leftovers:
    """The live buffers of this process, and the unreceived messages from or to its CPU devices.

    It first waits for this thread's launches that send, receive or use a buffer.
    """
    return _find("leftovers", drop=False)


def drop_leftovers() -> Leftovers:
    """Frees and drops all that `leftovers` lists, and returns that list."""
    found = _find("drop_leftovers", drop=True)
    with contextlib.ExitStack() as stack:  # frees all, even if one reports a failed launch
        for buffer in found.buffers:
            stack.push(buffer)
    return found


def _find(op: str, drop: bool) -> Leftovers:
    launches.finish(op, None)
    messages = [Message(*fields) for fields in _native.list_messages(drop)]
    return Leftovers(buffers.live_buffers(), messages)
