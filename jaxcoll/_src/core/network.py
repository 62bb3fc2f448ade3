"""Connects this process to those of other hosts, through UCX."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxcoll import _native
from jaxcoll._src.core import settings

_ADVICE = "UCX_NET_DEVICES chooses the interface"

_UCX_DEFAULTS = {
    "UCX_DEBUG_SIGNO": "0",  # or it takes SIGHUP, and the process outlives its terminal
    "UCX_TCP_SYN_CNT": "3",  # connecting blocks, and would for two minutes
    # With error handling, UCX sends all data in such segments. Its own 8 KiB are four times slower.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
}


def load() -> None:
    try:
        import libucx
    except ImportError:
        raise RuntimeError(
            "network=True needs UCX. Install it with: pip install 'jaxcoll[network]'"
        ) from None
    for name, value in _UCX_DEFAULTS.items():
        os.environ.setdefault(name, value)
    libucx.load_library()


def open_port(processes: int, nonce: int, devices: Sequence[int]) -> dict[str, Any]:
    """Returns what the others need in order to connect."""
    try:
        address = _native.open_port(processes)
    except RuntimeError as error:
        raise RuntimeError(f"{error}. {_ADVICE}") from None
    label = os.environ.get("JAXCOLL_HOST")
    host = socket.gethostname() + (f"/{label}" if label else "")
    return {"host": ascii(host), "nonce": nonce, "address": address.hex(), "devices": devices}


def connect(cards: Mapping[int, dict[str, Any]]) -> None:
    """Returns once a letter has come from each, so that a wrong interface shows now."""
    deadline = time.monotonic() + (timeout := settings.load().timeout)
    for process, card in cards.items():
        address = bytes.fromhex(card["address"])
        _native.connect_far(process, card["host"], card["nonce"], address, card["devices"])
    for process, card in cards.items():
        while not _native.has_heard_from(process):
            cause = _native.how_ended(process)
            if cause or time.monotonic() > deadline:
                silent = f"nothing came in {timeout:g} s (JAXCOLL_TIMEOUT)"
                raise RuntimeError(
                    f"cannot reach process {process} on host {card['host']}: {cause or silent}. "
                    f"{_ADVICE}"
                )
            time.sleep(0.002)
