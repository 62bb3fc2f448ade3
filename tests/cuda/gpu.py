"""Builds the CUDA back end, tests it on this machine's GPUs, and prints each result as it comes.

It needs no network. Each row runs in processes of its own, and the most telling ones come first.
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
BUDGET = 350  # seconds for everything
ROW_LIMIT = 60
BUILD_LIMIT = 150

OPS = ["collectives", "one_sided", "experts", "messages", "message_gradients"]
OPS.append("messages_between_programs")
ERRORS = ["failures", "failed_messages", "endless_loop", "deferred_errors"]
BETWEEN = ["processes_that_differ", "hazards"]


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


def gpu_rows(gpus):
    """A row without commands is skipped. Processes share GPUs only if there are too few."""
    yield 1, "1 device: XLA's hazards", job(["stored_program", "hazards", "donation"], gpus)
    yield 1, "1 device: cuBLASLt's scales", job(["matmul_scales"], gpus)
    yield 1, "2 processes: IPC, signals, hazards", job(["memory", "ping_pong", *BETWEEN], gpus, 2)
    yield 2, "speed", [[sys.executable, "-m", "bench.gpu", "gemm", "ops"]]
    harness = BUILD / "xla_ffi" / "cuda" / "tests" / "harness_gpu"
    yield 3, "2, 3 and 8 ranks in one launch", [[harness, "256", "all", "2", "3", "8"]]
    yield 3, "1 device: the other ops, errors", job([*OPS, *ERRORS, "raising_callback"], gpus)
    peers = [*OPS, *ERRORS, "hazards", "matmul_scales", "missing_peer", "recv_before_send"]
    yield 4, "1 process with all GPUs", gpus > 1 and job(peers, gpus, 1, gpus)
    yield 4, "2 processes: matmuls", job(["matmul_scales", "matmul_forms"], gpus, 2)
    yield 4, "2 processes: the other ops, errors", job([*OPS, *ERRORS, "missing_peer"], gpus, 2)
    yield 5, "1 device: matmul forms", job(["matmul_forms", "matmuls_on_other_gpus"], gpus)
    yield 5, "4 processes", job(["one_sided", "messages", "experts"], gpus, 4)
    yield 5, "full tiles, 3 ranks in one launch", [[harness, "131072", "all", "3"]]
    sanitizer = shutil.which("compute-sanitizer")
    command = [sanitizer, "--error-exitcode=1", harness, "256", "all", "3"]
    yield 5, "compute-sanitizer", sanitizer and [command]


def emulated_rows():
    """With several devices in a process, the stand-ins replay graphs."""
    one = ["stored_program", "single_gemms", "large_copies", "abandoned_launch", *ERRORS]
    yield 1, "1 device", job(one, 1)
    between = ["memory", "ping_pong", *BETWEEN, "messages", "messages_between_programs"]
    yield 1, "2 processes", job([*between, "failed_messages", "missing_peer"], 2, 2)
    yield 2, "3 devices: ops, errors", job([*OPS, *ERRORS, "missing_peer", "donation"], 3, 1, 3)
    matmuls = ["matmul_scales", "matmul_forms", "matmuls_on_other_gpus", "gemms_of_three_ranks"]
    yield 3, "3 devices: matmuls", job(matmuls, 3, 1, 3)
    runtime = ["missing_dependencies", "replayed_graphs", "late_deferred_errors", "parked_recv"]
    runtime += ["error_beside_xla_collective", "raising_callback", "overlapping_result"]
    yield 4, "3 devices: streams, graphs, links", job([*runtime, "routes_by_links"], 3, 1, 3)
    yield 5, "2 processes with 2 devices each", job(["one_sided", "freeing"], 4, 2, 2)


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
    parser.add_argument(
        "--seconds", type=float, default=BUDGET, help="rows after that are left out"
    )
    parser.add_argument("--emulate", metavar="FOLDER", help="use the host stand-ins built there")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    environment = {
        **os.environ,
        "JAXCOLL_BACKEND": "native",
        "JAXCOLL_TIMEOUT": "60",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }
    if arguments.emulate:
        environment["JAXCOLL_CUDA_EMULATE"] = str(Path(arguments.emulate).resolve())
        rows = list(emulated_rows())
        print("Emulated on host threads. No GPU is used.")
    else:
        rows = [*build_rows(), *gpu_rows(count_gpus(environment))]

    has_failed = False
    for step, name, commands in (row for row in rows if row[0] in arguments.steps):
        start = time.monotonic()
        verdict, output = "skipped", ""
        if commands and start >= deadline:
            verdict = "NO TIME LEFT"
        elif commands:
            # Two cores that others use too are much slower than a GPU's host.
            limit = BUILD_LIMIT if step == 0 or arguments.emulate else ROW_LIMIT
            verdict, output = run_together(commands, environment, min(deadline - start, limit))
        print(f"{step}  {name:<36} {verdict:<12} {time.monotonic() - start:4.0f} s", flush=True)
        if output and (verdict.isupper() or name == "speed"):
            print(output[-4000:], flush=True)
        has_failed |= verdict.isupper()
        if has_failed and step == 0:
            break
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
