"""Builds the CUDA back end, tests it on this machine's GPUs, and prints a table.

It needs no network. Each row runs in processes of its own, under a timeout.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "gpu"
OPS = ["collectives", "one_sided", "experts", "matmuls", "failures"]
BUDGET = 570  # seconds for everything
ROW_LIMIT = 150


def run_together(commands, environment, seconds):
    """Returns the verdict and the output. The first failure ends the other processes."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
        running = []
        for command in commands:
            running.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(running[-1].kill)
        while True:
            codes = [process.poll() for process in running]
            if any(codes) or None not in codes or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        log.seek(0)
        return "FAILED" if any(codes) else "TIMED OUT" if None in codes else "passed", log.read()


def job(cases, gpus, processes=1, devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    worker = [sys.executable, HERE / "worker.py"]
    return [
        [*worker, *map(str, (port, processes, index, devices, gpus)), *cases]
        for index in range(processes)
    ]


def build_rows():
    options = ["-DJAXCOLL_CUDA=ON", "-DJAXCOLL_CUDA_TESTS=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    options.append(f"-DPython_EXECUTABLE={sys.executable}")
    yield 0, "configure", [["cmake", "-S", ROOT, "-B", BUILD, *options]]
    targets = ["--target", "_native", "_cuda_native", "harness_gpu"]
    yield 0, "build", [["cmake", "--build", BUILD, "-j", str(os.cpu_count()), *targets]]
    yield 0, "copy the modules into jaxcoll/", [["cmake", "--install", BUILD, "--prefix", ROOT]]


def harness_rows():
    harness = BUILD / "xla_ffi" / "cuda" / "tests" / "harness_gpu"
    yield 2, "2, 3 and 8 ranks in one launch", [[harness, "256", "all", "2", "3", "8"]]
    yield 2, "the same with full tiles, 3 ranks", [[harness, "131072", "all", "3"]]
    sanitizer = shutil.which("compute-sanitizer")
    command = [sanitizer, "--error-exitcode=1", harness, "256", "all", "3"]
    yield 2, "under compute-sanitizer", sanitizer and [command]


def test_rows(gpus, is_emulated):
    """A row without commands is skipped. Processes share GPUs only if there are too few."""
    yield 1, "2 processes: IPC and ping-pong", job(["memory", "ping_pong"], gpus, 2)
    if not is_emulated:
        yield from harness_rows()
    yield 3, "1 device: every handler", job([*OPS, "matmuls_without_fp8", "deferred_errors"], gpus)
    if not is_emulated:
        yield 3, "GEMM speed", [[sys.executable, "-m", "bench.gpu", "gemm"]]
    for processes in 2, 4:
        name = f"{processes} processes on {min(processes, gpus)} GPUs"
        # Every process compiles every program, which a machine of two cores does slowly.
        cases = ["one_sided", "experts", "failures"] if is_emulated and processes > 2 else OPS
        yield 4, name, job(cases, gpus, processes)
    peers = job([*OPS, "missing_peer"], gpus, 1, gpus)
    yield 4, f"1 process with {max(gpus, 2)} GPUs", gpus > 1 and peers
    yield 5, "a missing peer", job(["missing_peer", "deferred_errors"], gpus, 2)
    if is_emulated:
        yield 5, "2 processes with 2 GPUs each", job(["one_sided", "freeing"], gpus, 2, 2)


def count_gpus(environment):
    program = "import jax; print(jax.device_count('cuda'))"
    found = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=90
    )
    if found.returncode != 0:
        sys.exit(f"JAX finds no GPU: {found.stderr.strip().splitlines()[-1]}")
    return int(found.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=range(6), help="0 is the build")
    parser.add_argument("--emulate", metavar="FOLDER", help="use the host stand-ins built there")
    arguments = parser.parse_args()
    deadline = time.monotonic() + BUDGET
    environment = {
        **os.environ,
        "JAXCOLL_BACKEND": "native",
        "JAXCOLL_TIMEOUT": "60",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    if arguments.emulate:
        environment["JAXCOLL_CUDA_EMULATE"] = str(Path(arguments.emulate).resolve())
        rows = list(test_rows(3, is_emulated=True))
    else:
        rows = [*build_rows(), *test_rows(count_gpus(environment), is_emulated=False)]

    table = []
    for step, name, commands in (row for row in rows if row[0] in arguments.steps):
        start = time.monotonic()
        verdict, output = "skipped", ""
        if commands:
            limit = min(deadline - start, ROW_LIMIT * (2 if step == 0 else 1))
            verdict, output = run_together(commands, environment, limit)
        table.append((step, name, verdict, f"{time.monotonic() - start:.0f}"))
        if verdict.isupper() or name == "GEMM speed":
            print(f"--- {name}: {verdict}\n{output[-4000:]}", flush=True)
        if verdict.isupper() and step == 0:
            break

    if arguments.emulate:
        print("Emulated on host threads. No GPU was used.")
    for row in [("step", "what", "result", "seconds"), *table]:
        print("{:<5} {:<36} {:<10} {:>7}".format(*row))
    return any(verdict.isupper() for _, _, verdict, _ in table)


if __name__ == "__main__":
    sys.exit(main())
