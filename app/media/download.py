"""Fetch a URL that a client gave, without letting the client reach what the operator has not allowed.

Each hop is handled alike: the host is checked, then resolved once, and every address is checked. The
connection may only use those addresses, so a name that resolves otherwise the second time gains nothing.
Redirects are followed here and not by aiohttp. No proxy, `.netrc` or cookie is used.
"""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote, urldefrag, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from app.media.hosts import NOT_FETCHED, AllowedHosts
from app.media.items import MediaError

MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2**14
_REDIRECTS = (301, 302, 303, 307, 308)
# Media are compressed already, and a compressed body could grow without bound.
_HEADERS = {"user-agent": "prefrontal", "accept-encoding": "identity"}
# What a URL may hold as it is. A signed URL must reach its server with its escapes unchanged.
_KEPT_IN_URL = "%/:@!$&'()*+,;=?[]"


async def download(url: str, hosts: AllowedHosts) -> AsyncGenerator[bytes, None]:
    """The body, piece by piece. The caller limits its size and the time."""
    try:
        for _ in range(MAX_REDIRECTS + 1):
            async with _get(_parsed(url), hosts) as response:
                if response.status in _REDIRECTS and "location" in response.headers:
                    url = urljoin(url, response.headers["location"])
                    continue
                if response.status != 200:
                    raise _not_fetched(f"its server answered with the status {response.status}")
                async for piece in response.content.iter_any():
                    yield piece
                return
    # The libraries' messages quote the URL, which may hold a secret, and the addresses of the host.
    except socket.gaierror:
        raise _not_fetched("its host is unknown") from None
    except aiohttp.ClientSSLError:
        raise _not_fetched("the TLS connection to its server failed") from None
    except (aiohttp.ClientError, OSError):
        raise _not_fetched("the connection to its server failed") from None
    except ValueError:
        raise _not_fetched("its URL is not valid") from None
    raise _not_fetched(f"it is redirected more than {MAX_REDIRECTS} times")


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in found]


@asynccontextmanager
async def _get(url: URL, hosts: AllowedHosts) -> AsyncIterator[aiohttp.ClientResponse]:
    host = url.raw_host or ""
    hosts.check_host(host)
    addresses = await resolve(host, url.port or 0)
    for address in addresses:
        hosts.check_address(host, address)
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Pinned(addresses)),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            trust_env=False,
        ) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        yield response


def _parsed(text: str) -> URL:
    if len(text) > MAX_URL_LENGTH:
        raise _not_fetched(f"its URL has more than {MAX_URL_LENGTH} characters")
    parts = urlsplit(urldefrag(text).url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise _not_fetched("it leads to no http or https URL")
    return URL.build(
        scheme=parts.scheme,
        authority=URL(f"{parts.scheme}://{parts.netloc}").raw_authority,
        path=quote(parts.path or "/", _KEPT_IN_URL),
        query_string=quote(parts.query, _KEPT_IN_URL),
        encoded=True,
    )


def _not_fetched(why: str) -> MediaError:
    return MediaError(f"could not be fetched: {why}.", NOT_FETCHED)


class _Pinned(AbstractResolver):
    """Answers with the addresses that have been checked."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass
