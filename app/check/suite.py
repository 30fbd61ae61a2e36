"""One run: it finds the model, and then runs that model's checks one after another."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from msgspec import Struct

from app.check import format_checks, metrics_checks, pooling_checks, text_checks
from app.check.checked_model import CheckedModel, PoorAnswer, SeenCard
from app.check.http_client import (
    BrokenConnection,
    CheckClient,
    Fault,
    NoService,
    Refusal,
    SentRequest,
    Skipped,
)
from app.check.metrics_checks import RestartWatch
from app.check.report import CheckResult, Report

# A check returns what it saw if it passes. It ends otherwise by raising `Fault`, `PoorAnswer` or `Skipped`.
Check = Callable[[CheckedModel], Awaitable[str]]

GENERATING: dict[str, Check] = {
    "stream": text_checks.stream,
    "logprobs": text_checks.logprobs,
    "stop": text_checks.stop,
    "n": text_checks.choices,
    "thinking-switch": format_checks.thinking_switch,
    "thinking-budget": format_checks.thinking_budget,
    "thinking-hidden": format_checks.hidden_thinking,
    "json": format_checks.schema,
    "json-thinking": format_checks.schema_after_thinking,
    "forced-call": format_checks.forced_call,
    "free-call": format_checks.free_call,
    "tool-result": format_checks.tool_result,
    "images": text_checks.images,
    "completions": text_checks.completions,
    "responses": text_checks.responses,
    "messages": text_checks.messages,
    "burst": text_checks.burst,
    "disconnect": metrics_checks.disconnect,
}
POOLING: dict[str, Check] = {
    "embeddings": pooling_checks.embeddings,
    "rerank": pooling_checks.rerank,
    "classify": pooling_checks.classify,
    "burst": pooling_checks.burst,
}
_RESTARTS = "restarts"
CHECK_NAMES = [*(GENERATING | POOLING), _RESTARTS]

_MODELS = SentRequest("/v1/models")
# What a server that is starting answers, or a proxy in front of it.
_NOT_READY = (502, 503, 504)
_POLL_SECONDS = 1.0


class CannotCheck(Exception):
    """No check can begin. The message is the one line that the operator sees."""


class _Cards(Struct):
    data: list[SeenCard]


def choose_card(cards: list[SeenCard], name: str | None, url: str) -> SeenCard:
    """The card of the named model, or else of the first that is no adapter."""
    for card in cards:
        if card.id == name or not (name or card.parent):
            return card
    served = ", ".join(card.id for card in cards) or "none"
    raise CannotCheck(f"{url} has no model {name or 'to use'}. It serves: {served}.")


async def list_cards(client: CheckClient, wait: float, on_wait: Callable[[str], None]) -> list[SeenCard]:
    """The server's models. It waits up to `wait` seconds for one that is starting."""
    deadline = monotonic() + wait
    while True:
        try:
            return (await client.fetch(_MODELS, _Cards, retried=(429,))).data
        except (Fault, Skipped) as error:
            if monotonic() >= deadline or not _is_temporary(error):
                raise CannotCheck(_why_not(client, error, wait)) from None
            on_wait(f"Waiting for {client.target.url}. {error}")
        await asyncio.sleep(_POLL_SECONDS)


def _is_temporary(error: Exception) -> bool:
    """Whether the failure may be that of a server that is still starting."""
    if isinstance(error, Refusal):
        return error.status in _NOT_READY
    return isinstance(error, NoService | BrokenConnection)


def _why_not(client: CheckClient, error: Exception, wait: float) -> str:
    """Why no check can begin, with advice where there is any."""
    url = client.target.url
    status = error.status if isinstance(error, Refusal) else None
    if status in (401, 403) and client.target.credential:
        return f"{url} refuses the API key."
    if status in (401, 403):
        return f"{url} needs an API key. Give --api-key, or set PREFRONTAL_API_KEY."
    if status in _NOT_READY and wait:
        return f"{url} is not ready after {wait:g} s. {error}"
    if status in _NOT_READY:
        return f"{url} is not ready, and --wait SECONDS would wait for it. {error}"
    if isinstance(error, BrokenConnection) and url.startswith("http://"):
        return f"Can't use {url}. {error} If the server has TLS, begin the URL with https://."
    return f"Can't use {url}. {error}"


async def run_checks(model: CheckedModel, only: list[str] | None, report: Report) -> None:
    """Run the checks for this kind of model, or `only` those, and add each result to the report."""
    watch = RestartWatch()
    checks = (GENERATING if "generate" in model.card.tasks else POOLING) | {_RESTARTS: watch.check}
    names = [name for name in checks if not only or name in only]
    names += sorted(set(only or ()) - set(checks))
    report.begin(model.card, len(names))
    if _RESTARTS in names:
        with suppress(Fault, Skipped):  # The checks will meet the same, and report it.
            await watch.begin(model)
    reason_to_skip = None
    for name in names:
        if name not in checks:
            report.add(CheckResult(name, "skip", "This is for another kind of model."))
        elif reason_to_skip:
            report.add(CheckResult(name, "skip", reason_to_skip))
        elif not await _run_check(name, checks[name], model, report):
            reason_to_skip = "The server has stopped answering."


async def _run_check(name: str, check: Check, model: CheckedModel, report: Report) -> bool:
    """Run one check and report it. Returns whether the server still answers."""
    report.running(name)
    began = monotonic()
    is_answering = True
    try:
        result = CheckResult(name, "pass", await check(model))
    except PoorAnswer as error:
        result = CheckResult(name, "poor", str(error))
    except Skipped as error:
        result = CheckResult(name, "skip", str(error))
    except Fault as fault:
        lines = list(dict.fromkeys(map(model.client.target.curl, fault.requests)))
        result = CheckResult(name, "fail", str(fault), lines)
        is_answering = not isinstance(fault, NoService)
    result.seconds = round(monotonic() - began, 2)
    report.add(result)
    return is_answering
