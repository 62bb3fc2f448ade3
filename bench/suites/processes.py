"""Collectives of f32 across two processes, which run bench/pair.py.

"gloo" is `lax` under `jax.distributed`. It stalls for milliseconds in some small `psum_scatter`
loops, so that ratio says little. "Best MPI" is the fastest of the others in each row. jaxcoll and
mpi4jax pay for XLA's loop and custom call in each repetition, and raw MPI does not.
"""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from bench import mpi
from bench.session import Session

_TIMEOUT_SECONDS = 900


def _peers(session: Session) -> dict[str, mpi.Library]:
    libraries = mpi.find()
    is_isolated = libraries and mpi.enter_isolation()  # they listen on every interface
    for name in mpi.NAMES:
        if name not in libraries:
            session.note(f"{name}: no mpiexec on PATH, so not measured")
        elif is_isolated:
            session.note(f"{name}: {libraries[name].version}")
        else:
            session.note(f"{name}: not measured, since `unshare` cannot keep it on loopback here")
            del libraries[name]
    return libraries


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def supervise(pair: list[subprocess.Popen], servers: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        statuses = [process.poll() for process in pair + servers]
        if any(statuses) or time.monotonic() > deadline:
            raise RuntimeError(f"a process failed or hangs; the exit statuses are {statuses}")
        if None not in statuses:
            return
        time.sleep(0.25)


def run(session: Session) -> None:
    os.environ.update(JAX_NUM_CPU_DEVICES="1", GLOO_SOCKET_IFNAME="lo")
    libraries = _peers(session)
    has_mpi4jax = "MPICH" in libraries and importlib.util.find_spec("mpi4jax")
    if not has_mpi4jax:
        session.note("mpi4jax: not measured, since it or MPICH is missing")

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(lib.serve(folder / name)) for name, lib in libraries.items()]
        arguments = [json.dumps(asdict(session)), str(folder), str(free_port())]
        command = [sys.executable, "-m", "bench.pair", *arguments]
        if has_mpi4jax:
            commands = [[*libraries["MPICH"].launcher(), *command, "mpi"]]
        else:
            commands = [[*command, rank] for rank in "01"]
        supervise([stack.enter_context(mpi.running(each)) for each in commands], servers)
