"""Fetches vLLM's server tests, and runs them in a process of their own against this one's servers."""

import hashlib
import os
import shutil
import socket
import subprocess
import tarfile
import tomllib
from importlib.metadata import version
from multiprocessing import Pipe
from pathlib import Path
from urllib.request import urlopen

from pytest import ExitCode

from tests.support.binaries import UV, install
from tests.support.server import environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "prefrontal-tools", "vllm-tests")
_PACKAGES = ("pytest-asyncio==1.5.0", "rapidfuzz==4.0.1", f"pytest=={version('pytest')}")
# With the package itself beside them, the tests would import that and not the installed one.
_UNPACKED = ("tests", "examples")
_ENDS_WELL = (ExitCode.OK, ExitCode.TESTS_FAILED, ExitCode.NO_TESTS_COLLECTED)
_FOLDER = "tests/entrypoints/e2e"


def source_archive():
    """The source distribution of the installed vLLM, from uv's index and with the hash that it gives."""
    # A lock file has the address and the hash. `pip download` would run the project's setup.py.
    command = [UV, "pip", "compile", "-", "--quiet", "--no-deps", "--format", "pylock.toml"]
    lock = subprocess.check_output(command, input=f"vllm=={version('vllm')}", text=True)
    (package,) = tomllib.loads(lock)["packages"]
    source, archive = package["sdist"], CACHE / f"vllm-{package['version']}.tar.gz"

    def is_intact():
        return (
            archive.exists()
            and hashlib.sha256(archive.read_bytes()).hexdigest() == source["hashes"]["sha256"]
        )

    if not is_intact():
        CACHE.mkdir(parents=True, exist_ok=True)
        with urlopen(source["url"], timeout=300) as response, archive.open("wb") as file:
            shutil.copyfileobj(response, file)
        assert is_intact(), f"{archive} doesn't have the hash that the index gives"
    return archive


class Suite:
    """vLLM's tests in `paths` but not in the files `left_out`, unpacked into `folder`, and their Python."""

    def __init__(self, folder, paths, left_out):
        def wanted(member, path):
            name = member.name.partition("/")[2]
            if member.isfile() and name.partition("/")[0] in _UNPACKED:
                return tarfile.data_filter(member.replace(name=name), path)

        with tarfile.open(source_archive()) as archive:
            archive.extractall(folder, filter=wanted)
        for path in left_out:
            (folder / _FOLDER / path).unlink()
        self._folder, self._paths = folder, paths
        self._python = install(CACHE / "python", *_PACKAGES, beside_project=True)

    def run(self, choose, servers):
        """What each test printed on failing, or None if it passed.

        `choose` gets the names of all the tests, and gives those to run, in their order.
        """
        results = {}

        def note(test, failure):
            results[test] = results.get(test) or failure

        answers = {"choose": choose, "model": servers.model_for, "url": servers.url_for, "note": note}
        ours, theirs = Pipe()
        log = self._folder / "log"
        with ours, log.open("w") as output, socket.socket() as deaf:
            # As a proxy, it refuses all that a test might fetch from another host.
            deaf.bind(("127.0.0.1", 0))
            with theirs:
                process = self._start(theirs.fileno(), deaf.getsockname()[1], output)
            try:
                while question := _next_question(ours):
                    ours.send(answers[question[0]](*question[1]))
                assert process.wait(60) in _ENDS_WELL, log.read_text()[-5000:]
            finally:
                process.kill()
        return results

    def _start(self, connection, proxy_port, output):
        proxies = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        env = environment(
            **dict.fromkeys(proxies, f"http://127.0.0.1:{proxy_port}"),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
            HF_HUB_OFFLINE="1",
            PYTHONPATH=str(Path(__file__).with_name("plugin")),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            PYTEST_ADDOPTS="",
            VLLM_PLUGINS="",
            VLLM_SUITE_CONNECTION=str(connection),
        )
        command = [
            *(self._python, "-m", "pytest", "-p", "swap_launcher", "-p", "pytest_asyncio.plugin"),
            # The conftest.py above that folder is for tests that load a model into their own process.
            *("--rootdir", _FOLDER, "--confcutdir", "tests/entrypoints", "--tb=short", "--durations=40"),
            *(f"{_FOLDER}/{path}" for path in self._paths),
        ]
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "pass_fds": [connection]}
        return subprocess.Popen(command, cwd=self._folder, env=env, **options)


def _next_question(connection):
    try:
        return connection.recv()
    except EOFError:
        return None
