"""From what a client wrote for an item, be it a data URL, bare base64 or another URL, to its bytes."""

import asyncio
import os
import re
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pybase64

from app.errors import StartupError
from app.media.download import download
from app.media.hosts import NOT_FETCHED, AllowedHosts
from app.media.items import MediaError, too_large
from app.settings import Settings

_PATH_FLAG = "--allowed-local-media-path"
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,15}):")
# Of one request.
_FETCHES_AT_ONCE = 8
# What becomes of base64 in a URL, in a mail or in the output of the `base64` command.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"\n"}
_IGNORED = b" \t\r\n="

# Is told of bytes that come from outside the request's body. It may raise.
Count = Callable[[int], None]


class Sources:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._hosts = AllowedHosts(settings.allowed_media_domains)
        self._folder: Path | None = None
        if given := settings.allowed_local_media_path:
            self._folder = Path(given).expanduser().resolve()
            if not self._folder.is_dir():
                raise StartupError(f"{_PATH_FLAG}: {given!r} is not a folder.")

    async def fetch(self, sources: Sequence[str], count: Count) -> dict[str, bytes | MediaError]:
        """Those of a request's sources that point elsewhere. They share one time limit and one total."""
        urls = list(dict.fromkeys(source for source in sources if not is_inline(source)))
        if not urls:
            return {}
        seconds, most = self._settings.media_fetch_timeout, self._settings.max_queued_body_bytes
        late = MediaError(f"was not fetched within {seconds:g} s (--media-fetch-timeout).", NOT_FETCHED)
        results: dict[str, bytes | MediaError] = dict.fromkeys(urls, late)
        waiting, total = iter(urls), 0

        def count_in_total(size: int) -> None:
            nonlocal total
            total += size
            if total > most:
                raise too_large(
                    f"is past the {most} bytes that a request may fetch (--max-queued-body-bytes)."
                )
            count(size)

        async def fetch_some() -> None:
            for url in waiting:
                try:
                    results[url] = await self._fetch(url.strip(), count_in_total)
                except MediaError as error:
                    results[url] = error

        workers = [asyncio.create_task(fetch_some()) for _ in urls[:_FETCHES_AT_ONCE]]
        try:
            done, _ = await asyncio.wait(workers, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
        finally:
            for worker in workers:
                worker.cancel()
        return results

    def decode(self, source: str) -> bytes:
        """A source that holds its bytes. What type a data URL declares is of no account."""
        encoded = source
        if _scheme(source):
            head, _, encoded = source.partition(",")
            if not head.rstrip().lower().endswith("base64"):
                raise MediaError("is a data URL without base64. It should begin like data:image/png;base64,")
        try:
            data = _from_base64(encoded)
        except ValueError:
            if _scheme(source):
                raise MediaError("is a data URL whose base64 is not valid.") from None
            raise MediaError("is neither a URL nor base64. A file's URL begins with file://.") from None
        self._check_size(len(data))
        return data

    async def _fetch(self, url: str, count: Count) -> bytes:
        scheme = _scheme(url)
        if scheme == "file":
            count(0)  # Nothing more is read once the total has been passed.
            data = await asyncio.to_thread(self._read_file, url)
            count(len(data))
            return data
        if scheme not in ("http", "https"):
            raise MediaError(f"has the scheme {scheme!r}. Send a data URL.", NOT_FETCHED)
        body = bytearray()
        async with aclosing(download(url, self._hosts)) as pieces:
            async for piece in pieces:
                self._check_size(len(body) + len(piece))
                count(len(piece))
                body += piece
        return bytes(body)

    def _read_file(self, url: str) -> bytes:
        try:
            path = self._allowed_path(url)
            # Opening a pipe or a device could block for ever.
            if not path.is_file():
                raise MediaError("names no file.", NOT_FETCHED)
            self._check_size(path.stat().st_size)
            return path.read_bytes()
        except (OSError, ValueError):
            raise MediaError("names a file that can't be read.", NOT_FETCHED) from None

    def _allowed_path(self, url: str) -> Path:
        """The refusal is the same whether or not the file exists."""
        if self._folder is None:
            raise MediaError(f"is a file's URL, and the server has no {_PATH_FLAG}.", NOT_FETCHED)
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
        # At a loop of links, `realpath` gives up and leaves the links that follow in the path.
        is_resolved = path == Path(os.path.realpath(path))
        if parts.netloc not in ("", "localhost") or not is_resolved or not path.is_relative_to(self._folder):
            raise MediaError(f"names a file outside {_PATH_FLAG}.", NOT_FETCHED)
        return path

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_media_bytes:
            raise too_large(f"has more than {self._settings.max_media_bytes} bytes (--max-media-bytes).")


def is_inline(source: str) -> bool:
    return _scheme(source) in ("", "data")


def _scheme(source: str) -> str:
    found = _SCHEME.match(source)
    return found[1].lower() if found else ""


def _from_base64(text: str) -> bytes:
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)
    letters = text.encode()
    for escape, letter in _ESCAPES.items():
        letters = letters.replace(escape, letter)
    letters = letters.translate(_URL_SAFE, _IGNORED)
    return pybase64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
