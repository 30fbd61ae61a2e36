"""The `prefrontal check` command."""

import argparse
import asyncio
from contextlib import aclosing

from app.check.client import CheckClient
from app.check.findings import CannotCheck
from app.check.options import parse_options, target_of, tls_context
from app.check.report import Report, TableReport, print_error
from app.check.run import CHECK_NAMES, find_model, run_checks
from app.check.subject import Subject


def check(words: list[str]) -> int:
    """Returns the exit status."""
    options = parse_options(words, CHECK_NAMES)
    report = Report() if options.json else TableReport()
    try:
        asyncio.run(_run(options, report))
    except CannotCheck as error:
        report.finish(str(error))
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        report.finish("The run was interrupted.")
        return 130
    report.finish(None)
    return 0 if report.holds else 1


async def _run(options: argparse.Namespace, report: Report) -> None:
    target = target_of(options)
    report.url, report.credential = target.url, target.credential
    async with aclosing(CheckClient(target, tls_context(options), options.timeout, report.waiting)) as client:
        card = await find_model(client, options.model, options.wait, report)
        await run_checks(Subject(client, card), options.only, report)
