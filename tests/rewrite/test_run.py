"""`jaxcoll run`, on scripts that do not import jaxcoll."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import TIMEOUT, Member, environment

SCRIPTS = Path(__file__).parents[1] / "programs"


def run(*words, cwd):
    command = [Path(sys.executable).with_name("jaxcoll"), "run", *words]
    return subprocess.run(
        command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=TIMEOUT
    )


@pytest.mark.parametrize("name", [["my app/main.py"], ["-m", "main"]], ids=["file", "module"])
def test_a_script_runs_as_under_python(name, tmp_path):
    folder = tmp_path / "my app"
    folder.mkdir()
    (folder / "beside.py").write_text("STATUS = 7")
    (folder / "main.py").write_text(
        "import sys, beside, jax\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(__name__, sys.argv[1:], jax.device_count())\n"
        "sys.exit(beside.STATUS)\n"
    )
    ended = run(*name, "--", "-m", "--help", "a b", cwd=folder if "-m" in name else tmp_path)
    assert (ended.returncode, ended.stdout) == (7, "__main__ ['--', '-m', '--help', 'a b'] 3\n")


def test_a_missing_script_is_named(tmp_path):
    ended = run("missing.py", cwd=tmp_path)
    assert ended.returncode == 2
    assert "there is no file 'missing.py'" in ended.stderr


def test_a_flax_training_loop_on_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        members = []
        for index in range(2):
            script = [SCRIPTS / "flax_training.py", f"127.0.0.1:{port}", index]
            members.append(Member([0, 1, 0, 0, "unchanged", "command", *script], {}))
            stack.callback(members[-1].close)
        for member in members:
            member.succeed()
            assert "has learnt; XLA's collectives: 0" in member.output
