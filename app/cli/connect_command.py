"""The `prefrontal connect` command: it asks a running server about its model, and prints an agent's settings.

The settings alone go to stdout, so that they can be evaluated or saved. Advice goes to stderr.
"""

import argparse
import asyncio
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import aclosing
from functools import cache
from importlib.metadata import version

from msgspec import Struct

from app.check.check_command import KEY_VARIABLES, add_server_flags, client_for
from app.check.http_client import CheckClient, Credential, Fault, SentRequest, Skipped, quoted
from app.check.report import print_error
from app.check.suite import CannotCheck, choose_card, list_cards
from app.cli.agent_settings import AGENTS, Agent, ServerFacts

_MAX_LISTED_NAMES = 10


class _Entry(Struct):
    slug: str
    supported_reasoning_levels: list[object] = []


class _Catalogue(Struct):
    # A router that answers /v1/models itself gives the plain list.
    models: list[_Entry] | None = None


def connect(words: list[str]) -> int:
    """Run `prefrontal connect` with these arguments, and return its exit status."""
    options = _parse_options(words)
    try:
        server, credential = asyncio.run(_ask_server(options))
    except CannotCheck as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    agent = AGENTS[options.agent]
    if options.agent == "codex" and _is_appending():
        print_error("If that file has a [table], move the new lines before [model_providers...] to its top.")
    print(agent.settings(server), flush=True)
    for line in _advice(agent, server, credential, options):
        print_error(line)
    return 0


def _parse_options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="prefrontal connect",
        usage=f"prefrontal connect {'|'.join(AGENTS)} URL [flags]",
        description="Print the settings with which a coding agent uses a running server.",
        epilog="No file is written, and no key is printed: the settings name the variable that holds it.",
        allow_abbrev=False,
    )
    parser.add_argument("agent", metavar="AGENT", choices=list(AGENTS), help=", ".join(AGENTS))
    add_server_flags(parser, timeout=10)
    return parser.parse_args(words)


async def _ask_server(options: argparse.Namespace) -> tuple[ServerFacts, Credential | None]:
    say_once = cache(print_error)
    async with aclosing(client_for(options, say_once)) as client:
        url, credential = client.target.url, client.target.credential
        cards = await list_cards(client, options.wait, say_once)
        card = choose_card(cards, options.model, url)
        if "generate" not in card.tasks:
            tasks = " or ".join(card.tasks)
            raise CannotCheck(f"The task of {card.id} at {url} is to {tasks}. An agent needs one that chats.")
        if not card.max_model_len:
            raise CannotCheck(f"{url} doesn't give the context of {card.id}. Is it a Prefrontal server?")
        entries = await _catalogue(client)
    if entries == []:
        raise CannotCheck(f"{card.id} at {url} has no chat template. Serve it with --chat-template.")
    facts = ServerFacts(
        url=url,
        model=card,
        names=[each.id for each in cards],
        context=card.max_model_len,
        reasons=any(each.supported_reasoning_levels for each in entries or () if each.slug == card.id),
        has_catalogue=entries is not None,
        key_variable=_key_variable(credential),
    )
    return facts, credential


async def _catalogue(client: CheckClient) -> list[_Entry] | None:
    request = SentRequest(f"/v1/models?client_version={version('prefrontal')}")
    try:
        return (await client.fetch(request, _Catalogue)).models
    except (Fault, Skipped) as error:
        raise CannotCheck(f"Can't use {client.target.url}. {error}") from None


def _key_variable(credential: Credential | None) -> str | None:
    """The variable that holds just this key or, if there is none, the one that the user is told to set."""
    if credential is None:
        return None
    return credential.variable if credential.is_exported else KEY_VARIABLES[0]


def _is_appending() -> bool:
    """Whether stdout is a file with text in it. TOML would put the first keys into that text's last table."""
    try:
        status = os.fstat(sys.stdout.fileno())
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def _advice(
    agent: Agent, server: ServerFacts, credential: Credential | None, options: argparse.Namespace
) -> Iterator[str]:
    if sys.stdout.isatty():
        yield agent.usage
    if credential and not credential.is_exported:
        yield f"Export {server.key_variable} with your key first. The settings read it from there."
    others = [quoted(name) for name in server.names if name != server.model.id]
    if others and not options.model:
        listed = ", ".join(others[:_MAX_LISTED_NAMES]) + (", ..." if others[_MAX_LISTED_NAMES:] else "")
        yield f"This is for {quoted(server.model.id)}. --model chooses another: {listed}."
    if server.context < agent.min_context:
        yield (
            f"A context of {server.context:,} tokens is small for {agent.name}, which will compact often or "
            f"fail. Serve with a --max-model-len of {agent.min_context} or more."
        )
    if options.agent == "codex" and not server.has_catalogue:
        yield "This URL gives no catalogue, so Codex won't offer apply_patch. Is a router in the way?"
    if options.cacert or options.insecure:
        yield f"{agent.name} must trust the server's certificate: name its authority in {agent.ca_variable}."
    if options.cert:
        yield f"These settings don't give {agent.name} the client certificate."
