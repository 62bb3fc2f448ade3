"""One of two processes that time collectives on jaxcoll, gloo, mpi4jax and raw MPI in turn.

`python -m bench.pair SESSION_AS_JSON FOLDER_OF_SERVERS PORT RANK`, where RANK may be "mpi".
"""

import contextlib
import json
import os
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxcoll
from bench import loops, mpi, ranks
from bench.collectives import KIB, MIB, PATTERNS, SIZES, Problem
from bench.results import Ratio, Row
from bench.session import Session, speedup
from bench.suites import scaling

GLOO_TARGETS = {KIB: 60, MIB: 6, 16 * MIB: 3}
MPI_CELL_TARGET, MPI_MEAN_TARGET = 0.9, 1.5


def take_a_core(rank: int) -> None:
    """Threads that start later inherit both settings."""
    # Otherwise two polling ranks sometimes share a core for a whole sample.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    # gloo is up to ten times faster if a thread that wakes does not preempt the running one.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def connect(port: str, rank: int, network: bool = False) -> None:
    # JAX has no setting for this, and gloo would listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    jaxcoll.initialize(network=network)


def _mpi4jax_loop(problem: Problem) -> loops.Loop:
    import mpi4jax
    from mpi4py import MPI

    rank = jax.process_index()
    op, shapes = {
        "all_gather": (mpi4jax.allgather, [(-1,), (2, -1)]),
        "psum": (partial(mpi4jax.allreduce, op=MPI.SUM), [(-1,), (-1,)]),
        "all_to_all": (mpi4jax.alltoall, [(2, -1), (2, -1)]),
        "ppermute": (lambda x: mpi4jax.sendrecv(x, x, 1 - rank, 1 - rank), [(-1,), (-1,)]),
    }[problem.op]
    x, wanted = problem.x[rank].reshape(shapes[0]), problem.wanted[rank].reshape(shapes[1])
    alone = jax.sharding.Mesh(np.array(jax.local_devices()), ranks.AXIS)
    return loops.checked_loop(f"mpi4jax's {problem.op}", op, x[None], wanted[None], alone)


def _measure(session: Session, clients: dict[str, mpi.Client], has_mpi4jax: bool) -> None:
    mesh, over_mpi = ranks.line(2), []
    for op in PATTERNS:
        for size in session.pick(SIZES, check=[KIB]):
            case = {"op": op, "bytes": size}
            if not session.wants("processes", case):
                continue
            problem = Problem.of(op, size, 2)
            repeaters: dict[str, Any] = {"jaxcoll": problem.loop(jaxcoll, mesh)}
            repeaters["gloo"] = problem.loop(lax, mesh)
            repeaters |= {name: client.loop(problem) for name, client in clients.items()}
            if has_mpi4jax and op != "psum_scatter":  # it has none
                repeaters["mpi4jax"] = _mpi4jax_loop(problem)
            times = loops.compare_loops(session, repeaters)
            ratios = [speedup(times, "gloo", GLOO_TARGETS.get(size))]
            if peers := list(times)[2:]:
                over_mpi.append(min(times.speedup("jaxcoll", over=peer) for peer in peers))
                ratios.append(Ratio("vs best MPI", over_mpi[-1], MPI_CELL_TARGET))
            session.record_times("processes", case, times, *ratios)
    if over_mpi:
        mean = Ratio("vs best MPI", statistics.geometric_mean(over_mpi), MPI_MEAN_TARGET)
        case = {"geometric mean of": f"{len(over_mpi)} cells"}
        session.record(Row("processes-mean", case, {}, [mean]))
    scaling.measure(session, "processes-scaling", mesh)


def main(session_json: str, folder: str, port: str, rank_text: str) -> None:
    session = Session(**json.loads(session_json))
    if has_mpi4jax := rank_text == "mpi":
        import mpi4jax
        from mpi4py import MPI

        rank_text = MPI.COMM_WORLD.rank
    rank = int(rank_text)
    session = session if rank == 0 else replace(session, log=None)
    if has_mpi4jax:
        session.note(f"mpi4jax: {mpi4jax.__version__}, on MPICH")
    take_a_core(rank)
    connect(port, rank)
    with contextlib.ExitStack() as stack:
        servers = sorted(Path(folder).iterdir())
        clients = {path.name: stack.enter_context(mpi.Client(path, rank)) for path in servers}
        _measure(session, clients, has_mpi4jax)
        multihost_utils.sync_global_devices("the end")


if __name__ == "__main__":
    main(*sys.argv[1:])
