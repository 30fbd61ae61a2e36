"""What a run prints: a table that grows as the checks end, or one JSON object."""

import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from app.check.checked_model import SeenCard
from app.check.findings import Credential

_NAME_WIDTH = 15
_MARKS = {
    "pass": ("pass", "green"),
    "poor": ("poor", "yellow"),
    "skip": ("skip", "dim"),
    "fail": ("FAIL", "bold red"),
}


@dataclass
class CheckResult:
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
        """A run in which the model was never asked anything shows nothing."""
        statuses = {each.status for each in self.results if each.name != "restarts" or each.status == "fail"}
        return "fail" not in statuses and bool(statuses - {"skip"})

    def waiting(self, reason: str) -> None:
        pass

    def begin(self, card: SeenCard, checks: int) -> None:
        self._model = card.id

    def running(self, name: str) -> None:
        pass

    def add(self, result: CheckResult) -> None:
        self.results.append(result)

    def finish(self, error: str | None) -> None:
        """`error` says why the run didn't begin, or didn't reach its end."""
        whole = {"ok": self.holds and not error, "url": self.url, "model": self._model, "error": error}
        print(json.dumps(whole | {"checks": list(map(asdict, self.results))}, indent=2))


class TableReport(Report):
    """On a terminal, a last line shows what is going on. Elsewhere each check is one plain line."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(highlight=False)
        self._spinner = self._console.status("")
        self._checks = 0
        self._activity = ""
        self._has_said_wait = False

    def waiting(self, reason: str) -> None:
        if self._console.is_terminal:
            self._show(f"{self._activity}{reason}")
        elif not self._has_said_wait:
            print(_printable(f"{self._activity}{reason}"), file=sys.stderr)
        self._has_said_wait = True

    def begin(self, card: SeenCard, checks: int) -> None:
        self._checks = checks
        facts = [
            card.family and f"family {card.family}",
            card.max_model_len and f"context {card.max_model_len}",
        ]
        facts.append(card.parent and f"adapter of {card.parent}")
        self._line(", ".join([f"Checking {card.id} at {self.url}", *(str(fact) for fact in facts if fact)]))
        self._line("")

    def running(self, name: str) -> None:
        self._activity = f"[{len(self.results) + 1}/{self._checks}] {name} "
        self._has_said_wait = False
        if self._console.is_terminal:
            self._show(self._activity)

    def add(self, result: CheckResult) -> None:
        super().add(result)
        mark, style = _MARKS[result.status]
        name, seconds = result.name.ljust(_NAME_WIDTH), f"{result.seconds:5.1f} s"
        if not self._console.is_terminal:
            self._line(f"{mark}  {name}  {seconds}  {result.detail}")
            return
        fixed = [Column(no_wrap=True) for _ in range(3)]
        row = Table.grid(*fixed, Column(overflow="fold"), padding=(0, 2))
        row.add_row(Text(mark, style), Text(name), Text(seconds, "dim"), Text(_printable(result.detail)))
        self._console.print(row)

    def finish(self, error: str | None) -> None:
        self._spinner.stop()
        failures = [each for each in self.results if each.status == "fail"]
        for failure in failures:
            self._line("")
            self._line(f"# To see {failure.name} fail:")
            for line in failure.curl:
                self._line(line)
        if failures and self.credential and not self.credential.is_exported:
            self._line(f"# Set {self.credential.variable} to the key first.")
        if not error:
            self._line("")
            self._line(self._summary())

    def _summary(self) -> str:
        count = Counter(each.status for each in self.results)
        seconds = sum(each.seconds for each in self.results)
        figures = f"{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped"
        if count["poor"]:
            figures += f", {count['poor']} held with a poor answer from the model"
        if self.holds:
            verdict = "All holds"
        elif count["fail"]:
            verdict = "FAILED"
        else:
            verdict = "Nothing could be checked"
        return f"{verdict}: {figures}, in {seconds:.0f} s."

    def _show(self, activity: str) -> None:
        self._spinner.update(Text(_printable(activity)))
        self._spinner.start()

    def _line(self, text: str) -> None:
        """It is never wrapped, so that a curl line can be copied."""
        self._console.out(_printable(text))


def print_error(message: str) -> None:
    print(f"prefrontal: {_printable(message)}", file=sys.stderr)


def _printable(text: str) -> str:
    """The server's text may hold line breaks and a terminal's escape codes, or what stdout can't encode."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
