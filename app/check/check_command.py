"""The `prefrontal check` command: its flags, and the URL, key and TLS settings that they come to.

`prefrontal connect` reaches a server with the same flags.
"""

import argparse
import asyncio
import os
import re
import ssl
from collections.abc import Callable
from contextlib import aclosing

import httpx

from app.check.checked_model import CheckedModel
from app.check.http_client import CheckClient, Credential, Target
from app.check.report import Report, TableReport, print_error
from app.check.suite import CHECK_NAMES, CannotCheck, choose_card, list_cards, run_checks
from app.errors import StartupError
from app.keys import secret_in_file

# The first is also the one that curl lines name when the key came in another way.
KEY_VARIABLES = ("PREFRONTAL_API_KEY", "VLLM_API_KEY")
# What people paste along with a server's address.
_ROUTE = re.compile(r"(/v1(/(chat/completions|completions|responses|messages|embeddings|models))?|/docs)$")


def check(words: list[str]) -> int:
    """Run `prefrontal check` with these arguments, and return its exit status."""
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
    async with aclosing(client_for(options, report.waiting)) as client:
        report.url, report.credential = client.target.url, client.target.credential
        cards = await list_cards(client, options.wait, report.waiting)
        card = choose_card(cards, options.model, client.target.url)
        await run_checks(CheckedModel(client, card), options.only, report)


def parse_options(words: list[str], check_names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="prefrontal check",
        usage="prefrontal check URL [flags]",
        description="Try a running server's promises with the model that it has.",
        epilog="The status is 0 if all holds, and 1 if not. A model's poor answer doesn't fail the run.",
        allow_abbrev=False,
    )
    add_server_flags(parser, timeout=300)
    parser.add_argument(
        "--only",
        metavar="CHECK",
        nargs="+",
        action="extend",
        choices=check_names,
        help=f"some of: {', '.join(check_names)}",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    return parser.parse_args(words)


def add_server_flags(parser: argparse.ArgumentParser, timeout: int) -> None:
    """Add the URL, and the flags that say how to reach that server and which of its models is meant."""
    add = parser.add_argument
    add("url", metavar="URL", help="such as localhost:8000 or https://example.com/llm/v1")
    add("--model", metavar="NAME", help="a served name or an adapter (default: the first that is listed)")
    add("--api-key", metavar="KEY", help=f"also {' or '.join(KEY_VARIABLES)}")
    add("--api-key-file", metavar="FILE", help="the server's key file: its key with name=check, or its first")
    add("--wait", metavar="SECONDS", type=_seconds, default=0, help="wait so long for a server that loads")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=timeout,
        help=f"for each request (default: {timeout})",
    )
    add("--cacert", metavar="FILE", help="trust this certificate authority")
    add("--insecure", action="store_true", help="don't verify the server's certificate")
    add("--cert", metavar="FILE", help="a client certificate and its private key, in one PEM file")


def client_for(options: argparse.Namespace, on_wait: Callable[[str], None]) -> CheckClient:
    """A client for the server that those flags describe."""
    return CheckClient(_target(options), _tls_context(options), options.timeout, on_wait)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([sm]?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 90s or 5m")
    return float(found[1]) * (60 if found[2] == "m" else 1)


def _target(options: argparse.Namespace) -> Target:
    tls_flags = []
    if options.cacert:
        tls_flags += ["--cacert", options.cacert]
    if options.cert:
        tls_flags += ["--cert", options.cert]
    if options.insecure:
        tls_flags.append("--insecure")
    return Target(base_url(options.url, prefers_tls=bool(tls_flags)), _credential(options), tuple(tls_flags))


def base_url(typed: str, *, prefers_tls: bool = False) -> str:
    """The server's URL without `/v1`, from an address as it was typed.

    An address without a scheme is plain HTTP if it has a port such as 8000, and otherwise HTTPS.
    """
    typed = typed.strip()
    has_scheme = "://" in typed
    try:
        url = httpx.URL(typed if has_scheme else f"https://{typed}")
    except httpx.InvalidURL as error:
        raise CannotCheck(f"The URL can't be read: {error}") from None
    if url.userinfo:
        raise CannotCheck("The URL has a user or a password. Give the key with --api-key.")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise CannotCheck(f"{typed!r} is not a server's URL, such as http://localhost:8000.")
    scheme = url.scheme
    if not has_scheme and url.port and not prefers_tls:
        scheme = "http"
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    return f"{scheme}://{url.netloc.decode()}{_ROUTE.sub('', path)}"


def _tls_context(options: argparse.Namespace) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.cacert)
    except OSError as error:
        raise CannotCheck(f"--cacert: can't load {options.cacert}: {error.strerror}.") from None
    try:
        if options.cert:
            context.load_cert_chain(options.cert)
    except OSError as error:
        raise CannotCheck(f"--cert: can't load {options.cert}: {error.strerror}.") from None
    if options.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _credential(options: argparse.Namespace) -> Credential | None:
    """The key to send: from the flag, or else the key file, or else a variable."""
    secret = (options.api_key or "").strip()
    if not secret and options.api_key_file:
        secret = _key_in_file(options.api_key_file)
    if secret:
        return _sendable(Credential(secret, KEY_VARIABLES[0], is_exported=False))
    for variable in KEY_VARIABLES:
        # The server reads these variables too, so they may hold its list of keys.
        value = os.environ.get(variable, "")
        if secrets := re.findall(r"""[^\s,\[\]"']+""", value):
            return _sendable(Credential(secrets[0], variable, is_exported=secrets[0] == value))
    return None


def _sendable(credential: Credential) -> Credential:
    if not credential.secret.isprintable():
        raise CannotCheck("The API key has a line break or another character that a header can't hold.")
    return credential


def _key_in_file(path: str) -> str:
    """The key named `check` in the server's key file, or else its first."""
    try:
        return secret_in_file(path, "check")
    except StartupError as error:
        raise CannotCheck(str(error)) from None
