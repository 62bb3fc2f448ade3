"""Swaps values between processes, through jax.distributed's store, for all of them or for none.

Each process posts its value and waits for the others'. Then it proposes an outcome: success, or why
it gives up. The store keeps the first proposal, and every process follows that one. So a late
process cannot go on with the value of one that has given up.
"""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

from jaxcoll._src.core import jax_private, settings

_POLL_SECONDS = 0.25
_SUCCESS = "success"

_turns: Counter[str] = Counter()  # by topic: how many swaps have begun
_deleted: Counter[str] = Counter()  # and how many of them have left the store


class _GivingUpError(Exception):
    pass


def swap(
    op: str,
    members: list[int],
    mine: Any,
    how_ended: Callable[[int], str | None],
    undo: Callable[[], None],
) -> dict[int, Any]:
    """Returns each member's value. Calls `undo` before it raises, unless the others succeed."""
    store, me = jax_private.key_value_store(), jax.process_index()
    topic = "jaxcoll/" + hashlib.sha256(f"{op}{members}".encode()).hexdigest()[:16]
    turn = _turns[topic]
    _turns[topic] += 1
    folder = f"{topic}/{turn}"
    try:
        store.key_value_set(f"{folder}/{me}", json.dumps(mine))
        for process in members:
            _await_value(folder, process, how_ended)
        proposal = _SUCCESS
    except _GivingUpError as cause:
        proposal = str(cause)
    except BaseException as error:  # Ctrl-C, above all
        if _propose(folder, f"process {me} was stopped by {type(error).__name__}") != _SUCCESS:
            undo()
        raise
    if (outcome := _propose(folder, proposal)) != _SUCCESS:
        undo()
        raise jax.errors.JaxRuntimeError(f"jaxcoll: {op}: {outcome}")
    values = {p: json.loads(store.key_value_try_get(f"{folder}/{p}")) for p in members}
    if me == members[0]:  # all have reached this turn, so nobody reads an earlier one
        for earlier in range(_deleted[topic], turn):
            store.key_value_delete(f"{topic}/{earlier}/")
        _deleted[topic] = turn
    return values


def _unless(code: str, action: Callable[..., Any], *arguments: Any) -> Any:
    """None if the store answers with this error code."""
    try:
        return action(*arguments)
    except jax.errors.JaxRuntimeError as error:
        if code not in str(error):
            raise
        return None


def _propose(folder: str, proposal: str) -> str:
    store = jax_private.key_value_store()
    _unless("ALREADY_EXISTS", store.key_value_set, f"{folder}/outcome", proposal)
    return store.key_value_try_get(f"{folder}/outcome")


def _await_value(folder: str, process: int, how_ended: Callable[[int], str | None]) -> None:
    """Waits in short steps, so as to notice Ctrl-C, a peer's end, and another's giving up."""
    store, timeout, waited = jax_private.key_value_store(), settings.load().timeout, 0.0
    key, step = f"{folder}/{process}", round(1000 * _POLL_SECONDS)
    while True:
        start, end = time.monotonic(), how_ended(process)
        if _unless("DEADLINE_EXCEEDED", store.blocking_key_value_get, key, step) is not None:
            return
        if cause := end or _unless("NOT_FOUND", store.key_value_try_get, f"{folder}/outcome"):
            raise _GivingUpError(cause)
        # A longer step means that this process was suspended, as the others may have been.
        waited += min(time.monotonic() - start, 1.2 * _POLL_SECONDS)
        if waited > timeout:
            raise _GivingUpError(
                f"timed out after {timeout:g} s (JAXCOLL_TIMEOUT) waiting for process {process} "
                f"to make the same call, so process {jax.process_index()} gave up on it"
            )
