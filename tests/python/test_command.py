"""What Python could change about the command. tests/cli tests the command itself."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pulseloco
import pytest

PACKAGE = Path(pulseloco.__file__).parent
SCRIPT = [Path(sys.executable).with_name("pulseloco")]
MODULE = [sys.executable, "-m", "pulseloco"]

needs_command = pytest.mark.skipif(
    not (PACKAGE / "_libpulseloco_command.so").exists(), reason="needs a build with the command"
)


def run(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 60} | options
    return subprocess.run(command, **options)


@pytest.fixture
def checkpoint(tmp_path):
    header = b'{"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}'
    path = tmp_path / "m.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    return path


@needs_command
@pytest.mark.parametrize("command", [SCRIPT, MODULE], ids=["script", "module"])
def test_output_and_exit_statuses(command, tmp_path):
    helped = run(*command, "--help")
    assert helped.returncode == 0 and helped.stdout.startswith(b"usage: pulseloco COMMAND")
    bare = run(*command)
    assert (bare.returncode, bare.stdout, bare.stderr) == (2, b"", helped.stdout)
    assert run(*command, "inspect", tmp_path / "absent").returncode == 6


@needs_command
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_arguments_keep_their_bytes(locale, checkpoint, tmp_path):
    chain = bytes(tmp_path) + b"/\xff\xc3 \xc3\xa9"
    done = run(*SCRIPT, "publish", chain, checkpoint, env=os.environ | {"LC_ALL": locale})
    assert done.returncode == 0 and os.listdir(chain)


@needs_command
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_follower_quietly(number, checkpoint, tmp_path):
    run(*SCRIPT, "publish", tmp_path / "chain", checkpoint, check=True)
    command = [*SCRIPT, "pull", "chain", "pulled.safetensors", "--follow"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as follower:
        try:
            assert b"step 0" in follower.stdout.readline()
            follower.send_signal(number)
            assert follower.communicate(timeout=60) == (b"", b"")
            assert follower.returncode == 0
        finally:
            follower.kill()


@needs_command
def test_a_closed_output_ends_it_with_sigpipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        done = run(*SCRIPT, "--help", stdout=output)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


@needs_command
def test_a_closed_socket_still_raises():
    code = (
        "import socket\nfrom pulseloco.__main__ import main\nmain()\n"
        "ours, theirs = socket.socketpair()\ntheirs.close()\nours.send(b'x')"
    )
    done = run(sys.executable, "-c", code, "--version")
    assert done.returncode == 1 and b"BrokenPipeError" in done.stderr


@needs_command
def test_it_imports_neither_pytorch_nor_numpy():
    done = run(*SCRIPT, "--version", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert "pulseloco._native" in imported and not imported & {"torch", "numpy"}


def test_a_build_without_the_command_says_so(tmp_path):
    for folder in PACKAGE.parent.glob("pulseloco*"):
        shutil.copytree(
            folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("*command.so")
        )
    done = run(*MODULE, "--help", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith(b"pulseloco: ") and b"-Dcli=disabled" in done.stderr
