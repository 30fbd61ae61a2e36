"""From what a client wrote for an item, be it a data URL, bare base64 or another URL, to its bytes."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pybase64

from app.errors import StartupError
from app.media.download import MAX_URL_LENGTH, download
from app.media.hosts import NOT_FETCHED, AllowedHosts
from app.media.items import MediaError, too_large
from app.settings import Settings
from app.work import checkpoint, in_thread, reserve

_PATH_FLAG = "--allowed-local-media-path"
_SCHEME = re.compile(r"\s{0,256}+([A-Za-z][A-Za-z0-9+.-]{0,15}):")
# Of one request.
_FETCHES_AT_ONCE = 8
# What becomes of base64 in a URL, in a mail or in the output of the `base64` command.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"\n"}
_IGNORED = b" \t\r\n="
# No one call on a slice holds the interpreter's lock for long.
_SLICE_LETTERS = 2**20

# Is told of bytes that come from outside the request's body, before they are kept. It may raise.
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

    async def fetch(self, sources: Sequence[str]) -> dict[str, bytes | MediaError]:
        """Those of a request's sources that point elsewhere. They share one time limit and one total.

        Their bytes count as the request's memory, so this raises a 503 if there is no room.
        """
        urls = list(dict.fromkeys(source for source in sources if not is_inline(source)))
        if not urls:
            return {}
        seconds, max_bytes = self._settings.media_fetch_timeout, self._settings.max_queued_body_bytes
        late = MediaError(f"was not fetched within {seconds:g} s (--media-fetch-timeout).", NOT_FETCHED)
        results: dict[str, bytes | MediaError] = dict.fromkeys(urls, late)
        waiting, total = iter(urls), 0

        def count(size: int) -> None:
            nonlocal total
            if total + size > max_bytes:
                limit = f"{max_bytes} bytes that a request may fetch (--max-queued-body-bytes)"
                raise too_large(f"is past the {limit}.")
            reserve(size)
            total += size

        async def fetch_some() -> None:
            for url in waiting:
                try:
                    results[url] = await self._fetch(url.strip(), count)
                except MediaError as error:
                    results[url] = error

        workers = [asyncio.create_task(fetch_some()) for _ in urls[:_FETCHES_AT_ONCE]]
        try:
            done, _ = await asyncio.wait(workers, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            if errors := [error for worker in done if (error := worker.exception())]:
                raise errors[0]
        finally:
            for worker in workers:
                worker.cancel()
        return results

    def decode(self, source: str) -> bytes:
        """A source that holds its bytes. What type a data URL declares is of no account."""
        start = 0
        if _scheme(source):
            start = source.find(",", 0, MAX_URL_LENGTH) + 1
            if not source[:start].removesuffix(",").rstrip().lower().endswith("base64"):
                raise MediaError("is a data URL without base64. It should begin like data:image/png;base64,")
        try:
            data = _from_base64(source, start)
        except ValueError:
            if _scheme(source):
                raise MediaError("is a data URL whose base64 is not valid.") from None
            raise MediaError("is neither a URL nor base64. A file's URL begins with file://.") from None
        self._check_size(len(data))
        return data

    async def _fetch(self, url: str, count: Count) -> bytes:
        if len(url) > MAX_URL_LENGTH:
            raise MediaError(f"has a URL of more than {MAX_URL_LENGTH} characters.", NOT_FETCHED)
        scheme = _scheme(url)
        if scheme == "file":
            return await self._read_file(url, count)
        if scheme not in ("http", "https"):
            raise MediaError(f"has the scheme {scheme!r}. Send a data URL.", NOT_FETCHED)
        body = BytesIO()
        async with aclosing(download(url, self._hosts)) as pieces:
            async for piece in pieces:
                self._check_size(body.tell() + len(piece))
                count(len(piece))
                body.write(piece)
        return body.getvalue()

    async def _read_file(self, url: str, count: Count) -> bytes:
        try:
            path, size = await in_thread(self._find_file, url)
            self._check_size(size)
            count(size)
            return await in_thread(_read, path, size)
        except (OSError, ValueError):
            raise MediaError("names a file that can't be read.", NOT_FETCHED) from None

    def _find_file(self, url: str) -> tuple[Path, int]:
        """Its path and size. Outside the folder, the refusal is the same whether or not it exists."""
        if self._folder is None:
            raise MediaError(f"is a file's URL, and the server has no {_PATH_FLAG}.", NOT_FETCHED)
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
        # At a loop of links, `realpath` gives up and leaves the links that follow in the path.
        is_resolved = path == Path(os.path.realpath(path))
        if parts.netloc not in ("", "localhost") or not is_resolved or not path.is_relative_to(self._folder):
            raise MediaError(f"names a file outside {_PATH_FLAG}.", NOT_FETCHED)
        # Opening a pipe or a device could block for ever.
        if not path.is_file():
            raise MediaError("names no file.", NOT_FETCHED)
        return path, path.stat().st_size

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_media_bytes:
            raise too_large(f"has more than {self._settings.max_media_bytes} bytes (--max-media-bytes).")


def is_inline(source: str) -> bool:
    return _scheme(source) in ("", "data")


def _scheme(source: str) -> str:
    found = _SCHEME.match(source)
    return found[1].lower() if found else ""


def _read(path: Path, size: int) -> bytes:
    """No more than has been counted, even if the file has grown."""
    with path.open("rb") as file:
        return file.read(size)


def _from_base64(text: str, start: int) -> bytes:
    if len(text) <= _SLICE_LETTERS:
        with suppress(ValueError):
            return pybase64.b64decode(text[start:], validate=True)
    data, left = BytesIO(), b""
    for letters in _slices(text, start):
        checkpoint()
        letters = left + letters
        whole = len(letters) - len(letters) % 4
        data.write(pybase64.b64decode(letters[:whole], validate=True))
        left = letters[whole:]
    data.write(pybase64.b64decode(left + b"=" * (-len(left) % 4), validate=True))
    return data.getvalue()


def _slices(text: str, start: int) -> Iterator[bytes]:
    """The text from `start`, in the standard alphabet and without padding."""
    while start < len(text):
        end = start + _SLICE_LETTERS
        if (cut_escape := text.find("%", end - 2, end)) >= 0:
            end = cut_escape
        letters = text[start:end].encode("ascii")
        if b"%" in letters:
            for escape, letter in _ESCAPES.items():
                letters = letters.replace(escape, letter)
        yield letters.translate(_URL_SAFE, _IGNORED)
        start = end
