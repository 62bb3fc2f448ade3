"""Runs a table's function in fresh processes, each of which is `python -m bench.jobs JOB RANK`."""

import contextlib
import fcntl
import os
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxcoll
from bench import ROOT
from bench.session import Session

_TIMEOUT_SECONDS = 1800
_IS_ISOLATED = "BENCH_IS_ISOLATED"
# XLA's fp8 dot and MPI's reductions allocate on every call. They are several times faster if
# malloc keeps its memory and uses huge pages, so every contender runs that way.
_MALLOC = {"hugetlb": 1, "mmap_max": 0, "trim_threshold": 2**34, "arena_max": 1}


@dataclass(frozen=True)
class Job:
    function: Callable[[Session], None]
    devices: int = 2  # in each process
    pair: str = ""  # two "processes", two "hosts", or two hosts with the "network" for put and send

    def run(self, session: Session, mpiexec: Sequence[str] = (), servers: Sequence = ()) -> None:
        """Raises ChildProcessError as soon as one of its processes or of the `servers` fails."""
        environment = {
            "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in _MALLOC.items()),
            **os.environ,
            **({"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"} if self.pair == "network" else {}),
            "GLOO_SOCKET_IFNAME": "lo",
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(self.devices),
            "JAXCOLL_BACKEND": "native",
            # Otherwise its threads spin on after each reference product, into the timings.
            "OPENBLAS_THREAD_TIMEOUT": "4",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        job = pickle.dumps((self, session, free_port())).hex()
        command = [*mpiexec, sys.executable, "-m", "bench.jobs", job]
        with contextlib.ExitStack() as stack:
            ranks = ["mpi"] if mpiexec else "01" if self.pair else "0"
            ours = [stack.enter_context(running([*command, r], env=environment)) for r in ranks]
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while set(statuses := [process.poll() for process in [*ours, *servers]]) != {0}:
                if any(statuses) or time.monotonic() > deadline:
                    raise ChildProcessError(f"{session.table} failed or hangs: {statuses=}")
                time.sleep(0.1)


@contextlib.contextmanager
def running(command: list[str], **options: Any) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # first, so that an mpiexec ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()  # jax.distributed takes SIGTERM for a mere notice


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def enter_isolation() -> bool:
    """Starts this program again in a network namespace of its own. False if none can be made."""
    if _IS_ISOLATED not in os.environ:
        prefix = ["unshare", "--map-root-user", "--net"]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            return False
        os.execvpe(prefix[0], prefix + sys.orig_argv, os.environ | {_IS_ISOLATED: "1"})
    # A new namespace has only a loopback interface, and that is down.
    siocsifflags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, siocsifflags, struct.pack("16sH22x", b"lo", up_and_running))
    return True


def _connect(pair: str, address: str, rank: int) -> None:
    # Otherwise two polling ranks sometimes share a core for a whole sample.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    # gloo is up to ten times faster if a thread that wakes does not preempt the running one.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if pair != "processes":
        os.environ["JAXCOLL_HOST"] = str(rank)
    # JAX has no setting for this, and gloo would listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    jaxcoll.initialize(network=pair == "network")


def _main(pickled: str, rank: str | int) -> None:
    job, session, port = pickle.loads(bytes.fromhex(pickled))
    if rank == "mpi":
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
    if job.pair:
        _connect(job.pair, f"127.0.0.1:{port}", int(rank))
    job.function(replace(session, log=None) if int(rank) else session)
    if job.pair:
        multihost_utils.sync_global_devices("the end")


if __name__ == "__main__":
    _main(*sys.argv[1:])
