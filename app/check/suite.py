"""One run: it finds the model, and then runs that model's checks one after another."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from msgspec import Struct

from app.check import format_checks as formats
from app.check import format_checks as thinking
from app.check import format_checks as tools
from app.check import metrics_checks as disconnect
from app.check import pooling_checks as pooling
from app.check import text_checks as burst
from app.check import text_checks as images
from app.check import text_checks as protocols
from app.check import text_checks as text
from app.check.checked_model import SeenCard, Subject
from app.check.findings import (
    BrokenConnection,
    CannotCheck,
    Fault,
    NoService,
    PoorAnswer,
    Refusal,
    SentRequest,
    Skipped,
)
from app.check.http_client import CheckClient
from app.check.metrics_checks import RestartWatch
from app.check.report import CheckResult, Report

Check = Callable[[Subject], Awaitable[str]]

GENERATING: dict[str, Check] = {
    "stream": text.stream,
    "logprobs": text.logprobs,
    "stop": text.stop,
    "n": text.choices,
    "thinking-switch": thinking.switch,
    "thinking-budget": thinking.budget,
    "thinking-hidden": thinking.hidden,
    "json": formats.schema,
    "json-thinking": formats.schema_after_thinking,
    "forced-call": tools.forced_call,
    "free-call": tools.free_call,
    "tool-result": tools.tool_result,
    "images": images.images,
    "completions": protocols.completions,
    "responses": protocols.responses,
    "messages": protocols.messages,
    "burst": burst.burst,
    "disconnect": disconnect.disconnect,
}
POOLING: dict[str, Check] = {
    "embeddings": pooling.embeddings,
    "rerank": pooling.rerank,
    "classify": pooling.classify,
    "burst": pooling.burst,
}
_RESTARTS = "restarts"
CHECK_NAMES = [*(GENERATING | POOLING), _RESTARTS]

_MODELS = SentRequest("/v1/models")
# What a server that is starting answers, or a proxy in front of it.
_NOT_READY = (502, 503, 504)
_POLL_SECONDS = 1.0


class _Cards(Struct):
    data: list[SeenCard]


async def find_model(client: CheckClient, name: str | None, wait: float, report: Report) -> SeenCard:
    cards = await _wait_for_cards(client, wait, report)
    for card in cards:
        if card.id == name or not (name or card.parent):
            return card
    served = ", ".join(card.id for card in cards) or "none"
    raise CannotCheck(f"{client.target.url} has no model {name or 'to check'}. It serves: {served}.")


async def _wait_for_cards(client: CheckClient, wait: float, report: Report) -> list[SeenCard]:
    deadline = monotonic() + wait
    while True:
        try:
            return (await client.fetch(_MODELS, _Cards, retried=(429,))).data
        except (Fault, Skipped) as finding:
            if monotonic() >= deadline or not _may_pass(finding):
                raise CannotCheck(_why_not(client, finding, wait)) from None
            report.waiting(f"Waiting for {client.target.url}. {finding}")
        await asyncio.sleep(_POLL_SECONDS)


def _may_pass(finding: Exception) -> bool:
    if isinstance(finding, Refusal):
        return finding.status in _NOT_READY
    return isinstance(finding, NoService | BrokenConnection)


def _why_not(client: CheckClient, finding: Exception, wait: float) -> str:
    url = client.target.url
    status = finding.status if isinstance(finding, Refusal) else None
    if status in (401, 403) and client.target.credential:
        return f"{url} refuses the API key."
    if status in (401, 403):
        return f"{url} needs an API key. Give --api-key, or set PREFRONTAL_API_KEY."
    if status in _NOT_READY and wait:
        return f"{url} is not ready after {wait:g} s. {finding}"
    if status in _NOT_READY:
        return f"{url} is not ready, and --wait SECONDS would wait for it. {finding}"
    if isinstance(finding, BrokenConnection) and url.startswith("http://"):
        return f"Can't check {url}. {finding} If the server has TLS, begin the URL with https://."
    return f"Can't check {url}. {finding}"


async def run_checks(subject: Subject, only: list[str] | None, report: Report) -> None:
    watch = RestartWatch()
    checks = (GENERATING if "generate" in subject.card.tasks else POOLING) | {_RESTARTS: watch.check}
    names = [name for name in checks if not only or name in only]
    names += sorted(set(only or ()) - set(checks))
    report.begin(subject.card, len(names))
    if _RESTARTS in names:
        with suppress(Fault, Skipped):  # The checks will meet the same, and report it.
            await watch.begin(subject)
    reason_to_skip = None
    for name in names:
        if name not in checks:
            report.add(CheckResult(name, "skip", "This is for another kind of model."))
        elif reason_to_skip:
            report.add(CheckResult(name, "skip", reason_to_skip))
        elif not await _run_check(name, checks[name], subject, report):
            reason_to_skip = "The server has stopped answering."


async def _run_check(name: str, check: Check, subject: Subject, report: Report) -> bool:
    """Returns whether the server still answers."""
    report.running(name)
    began = monotonic()
    is_answering = True
    try:
        result = CheckResult(name, "pass", await check(subject))
    except PoorAnswer as finding:
        result = CheckResult(name, "poor", str(finding))
    except Skipped as finding:
        result = CheckResult(name, "skip", str(finding))
    except Fault as fault:
        lines = list(dict.fromkeys(map(subject.client.target.curl, fault.requests)))
        result = CheckResult(name, "fail", str(fault), lines)
        is_answering = not isinstance(fault, NoService)
    result.seconds = round(monotonic() - began, 2)
    report.add(result)
    return is_answering
