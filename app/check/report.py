"""What a run prints: a table that grows as the checks end, or one JSON object."""

import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from app.check.checked_model import SeenCard
from app.check.http_client import Credential

_NAME_WIDTH = 15


@dataclass
class CheckResult:
    """One check's verdict, with what it saw and, if it failed, the curl lines that show that."""

    name: str
    status: Literal["pass", "poor", "skip", "fail"]
    detail: str
    curl: list[str] = field(default_factory=list)
    seconds: float = 0.0


class Report:
    """Gathers the results, and prints them as JSON at the end."""

    def __init__(self) -> None:
        self.url: str | None = None
        self.credential: Credential | None = None
        self.results: list[CheckResult] = []
        self._model: str | None = None

    @property
    def holds(self) -> bool:
        """Whether no check failed, and at least one asked the model something."""
        statuses = {each.status for each in self.results if each.name != "restarts" or each.status == "fail"}
        return "fail" not in statuses and bool(statuses - {"skip"})

    def waiting(self, reason: str) -> None:
        """Note that the run waits for the server."""

    def begin(self, card: SeenCard, checks: int) -> None:
        self._model = card.id

    def running(self, name: str) -> None:
        """Note that a check begins."""

    def add(self, result: CheckResult) -> None:
        self.results.append(result)

    def finish(self, error: str | None) -> None:
        """End the report. `error` says why the run didn't begin, or didn't reach its end."""
        whole = {"ok": self.holds and not error, "url": self.url, "model": self._model, "error": error}
        print(json.dumps(whole | {"checks": list(map(asdict, self.results))}, indent=2))


class TableReport(Report):
    """Prints a line as each check ends, and then a curl line for each failure, and a summary."""

    def __init__(self) -> None:
        super().__init__()
        self._checks = 0
        self._activity = ""
        self._has_said_wait = False

    def waiting(self, reason: str) -> None:
        if not self._has_said_wait:
            print(_printable(f"{self._activity}{reason}"), file=sys.stderr)
        self._has_said_wait = True

    def begin(self, card: SeenCard, checks: int) -> None:
        self._checks = checks
        facts = [
            card.family and f"family {card.family}",
            card.max_model_len and f"context {card.max_model_len}",
        ]
        facts.append(card.parent and f"adapter of {card.parent}")
        _print_line(", ".join([f"Checking {card.id} at {self.url}", *(str(fact) for fact in facts if fact)]))
        _print_line("")

    def running(self, name: str) -> None:
        self._activity = f"[{len(self.results) + 1}/{self._checks}] {name} "
        self._has_said_wait = False

    def add(self, result: CheckResult) -> None:
        super().add(result)
        verdict = "FAIL" if result.status == "fail" else result.status
        _print_line(f"{verdict}  {result.name:{_NAME_WIDTH}}  {result.seconds:5.1f} s  {result.detail}")

    def finish(self, error: str | None) -> None:
        failures = [each for each in self.results if each.status == "fail"]
        for failure in failures:
            _print_line("")
            _print_line(f"# To see {failure.name} fail:")
            for line in failure.curl:
                _print_line(line)
        if failures and self.credential and not self.credential.is_exported:
            _print_line(f"# Set {self.credential.variable} to the key first.")
        if not error:
            _print_line("")
            _print_line(self._summary())

    def _summary(self) -> str:
        count = Counter(each.status for each in self.results)
        seconds = sum(each.seconds for each in self.results)
        figures = f"{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped"
        if count["poor"]:
            figures += f", {count['poor']} held with a poor answer from the model"
        if self.holds:
            outcome = "All holds"
        elif count["fail"]:
            outcome = "FAILED"
        else:
            outcome = "Nothing could be checked"
        return f"{outcome}: {figures}, in {seconds:.0f} s."


def _print_line(text: str) -> None:
    print(_printable(text), flush=True)


def print_error(message: str) -> None:
    print(f"prefrontal: {_printable(message)}", file=sys.stderr)


def _printable(text: str) -> str:
    """Escape what a server's text may hold: line breaks, terminal codes, and what stdout can't encode."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
