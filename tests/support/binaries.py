"""Outside programs that some tests need. `.ci/tools` installs them, but for those written in Python."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

UV = str(Path(sys.executable).with_name("uv"))


def program(name, folders=()):
    """Its path, on PATH or in `folders`.

    A missing one skips the test, except in CI, where a skip would go unseen.
    """
    if path := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)])):
        return path
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"{name} is not on PATH; `source .ci/tools` installs it")


def run(name, *arguments, succeeds=True, **options):
    """What it printed: its output if it should succeed, else its errors."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


def install(folder, *requirements, beside_project=False):
    """A Python that has `requirements` and, if `beside_project`, PyTorch and transformers from this one."""
    subprocess.run(
        [UV, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    python = str(Path(folder, "bin", "python"))
    subprocess.run([UV, "pip", "install", "--quiet", "--python", python, *requirements], check=True)
    if beside_project:
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
    return python


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(name, *arguments):
    """Keeps a server running. Gives a function that is true while it runs, and fails with its log after."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([program(name), *arguments], stdout=log, stderr=log)

        def is_running():
            assert process.poll() is None, Path(log.name).read_text()
            return True

        try:
            yield is_running
        finally:
            process.kill()
            process.wait()
