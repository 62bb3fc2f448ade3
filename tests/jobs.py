"""Runs a function of tests/programs in fresh processes, alone or as a job on loopback."""

import atexit
import contextlib
import faulthandler
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

TIMEOUT = 240


def environment(**settings):
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    fixed = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    return os.environ | fixed | settings


class Member:
    """One process. Its output goes to a file, so that it can never block on a pipe."""

    def __init__(self, arguments, settings):
        self.arguments, self.settings = arguments, settings
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "jobs", *map(str, arguments)],
            env=environment(**settings),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def report(self):
        """How it ended or, if it has not, where its threads are."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
        return f"exit status {self.process.poll()}\n{self.output}"

    def await_line(self, text):
        """The first line that has `text`, as soon as there is one."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            has_ended = self.process.poll() is not None
            for line in self.output.splitlines():
                if text in line:
                    return line
            assert not has_ended and time.monotonic() < deadline, f"no {text!r}: {self.report()}"  # noqa: PT018
            time.sleep(0.02)

    def succeed(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(TIMEOUT)
        assert self.process.returncode == 0, self.report()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()


_reserved = []


def free_port():
    """It stays bound, or a test in another worker could draw it before its server has started."""
    if len(_reserved) == 8:
        _reserved.pop(0).close()
    _reserved.append(holder := socket.socket())
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets that server bind it too
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@contextlib.contextmanager
def job(module, function, *arguments, processes=1, devices=None, hosts=1, **settings):
    port = free_port()
    with contextlib.ExitStack() as stack:
        members = []
        for index in range(processes):
            own = {"JAXCOLL_HOST": str(index * hosts // processes), **settings}
            place = [index, processes, port, devices or 0]
            members.append(Member([*place, module, function, *arguments], own))
            stack.callback(members[-1].close)
        yield members


def run_program(*arguments, **options):
    with job(*arguments, **options) as members:
        # The first to fail has the cause; the others may only be waiting for it.
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and {m.process.poll() for m in members} in (
            {None},
            {None, 0},
        ):
            time.sleep(0.05)
        assert all(member.process.returncode == 0 for member in members), "\n".join(
            f"--- process {index}: {member.report()}" for index, member in enumerate(members)
        )


def keep_gloo_on_loopback():
    """Otherwise it listens on whatever address the host's name has."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")


def _main(index, processes, port, devices, module, function, *arguments):
    import jax

    keep_gloo_on_loopback()
    program = importlib.import_module(f"programs.{module}")
    jax.config.update("jax_num_cpu_devices", int(devices) or getattr(program, "DEVICES", 1))
    if int(processes) > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, int(processes), int(index), coordinator_bind_address=address
        )
    getattr(program, function)(*arguments)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _main(*sys.argv[1:])
