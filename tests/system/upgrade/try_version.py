"""Tries the last commit against another version of vLLM, in a clone with its own environment.

    make try-vllm VERSION=0.37.0 ARGS="-k logprobs"    # without VERSION, the newest; ARGS go to pytest

It prints what broke, and exits with 1 if anything did. This checkout and its environment stay as they are.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from app.engine.patches import pinned_version
from tests.system.upgrade import originals

ROOT = Path(__file__).parents[3]
CLONES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "prefrontal-vllm")
# A change to the engine's messages tends to leave a test waiting, so each has a limit.
_TEST_LIMIT = "-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true"
_MAX_LINES = 60


def newest_version():
    command = [ROOT / ".venv/bin/uv", "pip", "compile", "-", "--no-deps", "--quiet", "--no-header"]
    return re.search(r"vllm==(\S+)", subprocess.check_output(command, input="vllm", text=True))[1]


class Clone:
    """A clone of this repository whose pin is `version`. Its environment is kept for the next run."""

    def __init__(self, version):
        self.folder = CLONES / version
        self.logs = self.folder / ".venv/logs"
        self.logs.mkdir(parents=True, exist_ok=True)
        for command in (["init"], ["fetch", ROOT, "HEAD"], ["reset", "--hard", "FETCH_HEAD"]):
            subprocess.run(["git", *command, "--quiet"], cwd=self.folder, check=True)
        project = self.folder / "pyproject.toml"
        project.write_text(project.read_text().replace(f"vllm=={pinned_version()}", f"vllm=={version}"))

    def run(self, name, *command):
        """Run a command in the clone. Returns its output if it fails, and otherwise ""."""
        log = self.logs / f"{name}.log"
        print(f"{shlex.join(command)} > {log}", file=sys.stderr)
        with log.open("w") as output:
            status = subprocess.call(command, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)
        return log.read_text() if status else ""

    def check_originals(self):
        (package,) = self.folder.glob(".venv/lib/python*/site-packages/vllm")
        changed, log = originals.changed(package), self.logs / "originals.diff"
        pinned = originals.installed_package()
        log.write_text("\n".join(originals.difference(each, pinned, package) for each in changed))
        return [*(each.name for each in changed), f"Read their differences in {log}"] if changed else []

    def check_types(self):
        return lines_of(self.run("types", ".venv/bin/mypy"), r".*: error: .*")

    def check_flags(self):
        if failure := self.run("flags", ".venv/bin/python", "-m", "tests.cli.flags_page", "--read-vllm"):
            return lines_of(failure, r"\w+Error.*")
        difference = self.run("flags", "git", "diff", "--exit-code", "app/cli/vllm_flags.txt")
        changes = re.findall(r"^([+-])(--[a-z].*)", difference, re.MULTILINE)
        return [f"{'new' if sign == '+' else 'gone'}: {flag}" for sign, flag in changes]

    def check_tests(self, flags):
        arguments = f"ARGS={_TEST_LIMIT} --deselect tests/system/upgrade {shlex.join(flags)}"
        return lines_of(self.run("tests", "make", "test", arguments), r"(?:FAILED|ERROR) tests/.*")


def lines_of(output, pattern):
    """The lines of a failed command that match `pattern` or, if none does, its last ones."""
    return re.findall(f"^{pattern}", output, re.MULTILINE) or output.splitlines()[-10:]


def report(title, findings):
    print(f"\n{title}: {'' if findings else 'nothing broke'}".rstrip())
    for line in findings[:_MAX_LINES]:
        print(f"  {line}")
    if len(findings) > _MAX_LINES:
        print(f"  and {len(findings) - _MAX_LINES} more, in the log")
    sys.stdout.flush()
    return bool(findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", default="")
    arguments, pytest_flags = parser.parse_known_args()
    version = arguments.version or newest_version()
    if not re.fullmatch(r"\d[\w.+]*", version):
        parser.error(f"{version!r} is not a version, such as {pinned_version()}")
    print(f"Trying vLLM {version} in the place of {pinned_version()}.", flush=True)
    clone = Clone(version)
    if report("Installing", clone.run("install", "make", "lock", "install").splitlines()[-15:]):
        return 1
    has_broken = [
        report("Our use of its names and types", clone.check_types()),
        report("Its code that we copy or override", clone.check_originals()),
        report("Its flags", clone.check_flags()),
        report("Our tests", clone.check_tests(pytest_flags)),
    ]
    return int(any(has_broken))


if __name__ == "__main__":
    sys.exit(main())
