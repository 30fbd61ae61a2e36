"""Data URLs, files and downloads. Every name here resolves to a server that the test has started."""

import asyncio
import base64
import gzip
import os
import socket
import ssl
from unittest import mock
from urllib.parse import quote

import pybase64
import pytest
import trustme

from app.errors import StartupError
from app.media.media_items import MediaError
from app.media.sources import MediaSources
from app.settings import Settings
from tests.media.support import WebServer

DATA = bytes(range(251, 256)) * 20
ENCODED = base64.b64encode(DATA).decode()


def fetch_all(urls, **settings):
    results = asyncio.run(MediaSources(Settings(**settings)).fetch(urls))
    return [each.message if isinstance(each, MediaError) else each for each in results.values()]


def fetch(url, hosts="127.0.0.1", **settings):
    """The bytes, or the message."""
    (result,) = fetch_all([url], allowed_media_domains=hosts, **settings)
    return result


@pytest.fixture
def resolved(monkeypatch):
    """The names that were looked up. No real resolver knows them, so only this answer can be used."""
    names = []

    async def resolve(host, port):
        names.append(host)
        return ["127.0.0.1"]

    monkeypatch.setattr("app.media.sources.resolve", resolve)
    return names


@pytest.mark.parametrize(
    "source",
    [
        f"data:image/png;base64,{ENCODED}",
        f" DATA:image/jpg;charset=utf-8;BASE64, {ENCODED}\n",
        f"data:;base64,{ENCODED.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{quote(ENCODED, safe='')}",
        ENCODED,
    ],
)
def test_base64_as_clients_write_it(source, monkeypatch):
    assert MediaSources(Settings()).decode(source) == DATA
    for letters in range(3, 12):
        monkeypatch.setattr("app.media.sources._SLICE_LETTERS", letters)
        assert MediaSources(Settings()).decode(source) == DATA


def test_a_large_file_is_decoded_in_slices():
    """One call on all of it would keep the event loop from the interpreter's lock."""
    data = DATA * 50_000
    with mock.patch("pybase64.b64decode", wraps=pybase64.b64decode) as decode:
        assert MediaSources(Settings()).decode(base64.b64encode(data).decode()) == data
    assert max(len(call.args[0]) for call in decode.call_args_list) <= 2**20


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"data:image/png;base64,b'{ENCODED}'", "base64 is not valid"),
        ("data:image/png;base64,ñ", "base64 is not valid"),
        ("data:image/png;base64", "without base64"),
        ("data:image/svg+xml,<svg/>", "without base64"),
        ("/home/ada/cat.png", "file://"),
        (base64.b64encode(DATA + b"!").decode(), "--max-media-bytes"),
    ],
)
def test_what_is_no_data(source, message):
    with pytest.raises(MediaError, match=message):
        MediaSources(Settings(max_media_bytes=len(DATA))).decode(source)


def test_files_are_read_only_inside_the_folder(tmp_path):
    folder, secret = tmp_path / "media", tmp_path / "media-private" / "secret.png"
    for file in (folder / "my cats" / "ñ.png", secret):
        file.parent.mkdir(parents=True)
        file.write_bytes(DATA)
    (folder / "inside").symlink_to(folder / "my cats")
    (folder / "outside").symlink_to(secret.parent)
    (folder / "loop").symlink_to(folder / "loop")
    (tmp_path / "mounted").symlink_to(folder)
    os.mkfifo(folder / "pipe")

    def read(path, host="", **settings):
        return fetch(
            f"file://{host}{folder}/{path}", allowed_local_media_path=f"{tmp_path}/mounted", **settings
        )

    for path in ("my%20cats/%C3%B1.png", "my cats/ñ.png", "inside/ñ.png", "../mounted/inside/ñ.png"):
        assert read(path) == DATA
    outside = ["../media-private/secret.png", "%2e%2e/media-private/secret.png", "../nothing"]
    outside += ["outside/secret.png", "outside/../media-private/secret.png", "loop/../outside/secret.png"]
    assert {read(path) for path in outside} == {"names a file outside --allowed-local-media-path."}
    assert "outside" in read("inside/ñ.png", host="nas")
    assert {read(path) for path in ("pipe", "inside", "nothing", "loop")} == {"names no file."}
    assert "can't be read" in read("a%00b")
    assert "--max-media-bytes" in read("inside/ñ.png", max_media_bytes=len(DATA) - 1)
    assert "no --allowed-local-media-path" in fetch(secret.as_uri())
    with pytest.raises(StartupError, match="not a folder"):
        MediaSources(Settings(allowed_local_media_path=str(secret)))


def test_nothing_is_fetched_by_default(web, resolved):
    assert "--allowed-media-domains" in fetch(f"http://cdn.test:{web.port}/", hosts="")
    assert (web.asked, resolved) == ([], [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_a_star_does_not_reach_loopback(web, host):
    assert isinstance(fetch(f"http://{host}:{web.port}/", hosts="*"), str)
    assert web.asked == []


def test_the_connection_goes_to_the_address_that_was_checked(web, resolved):
    web.pages["/a"] = DATA
    assert fetch(f"http://cdn.test:{web.port}/a", hosts="cdn.test") == DATA
    assert (resolved, web.asked[0].headers["host"]) == (["cdn.test"], f"cdn.test:{web.port}")


def test_every_redirect_is_checked(web, resolved, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    web.pages = {"/a": DATA, "/near": "a", "/file": (tmp_path / "a").as_uri(), "/round": "/round"}
    web.pages["/far"] = f"http://other.test:{web.port}/a"
    site = f"http://cdn.test:{web.port}"
    assert fetch(f"{site}/near", "cdn.test") == fetch(f"{site}/far", "cdn.test other.test") == DATA
    web.asked.clear()
    assert "'other.test', which --allowed-media-domains" in fetch(f"{site}/far", "cdn.test")
    assert "not public" in fetch(f"{site}/far", "cdn.test *")
    assert [request.path for request in web.asked] == ["/far", "/far"]
    assert "no http or https" in fetch(f"{site}/file", "cdn.test", allowed_local_media_path=str(tmp_path))
    assert "more than 5 times" in fetch(f"{site}/round", "cdn.test")


def test_a_url_reaches_its_server_as_it_was_signed(web):
    web.pages["/o/a%2Fb%20c%C3%B1.png?sig=x%2By%3D&t=a%2Fb:c"] = DATA
    assert fetch(f" {web.url}/o/a%2Fb cñ.png?sig=x%2By%3D&t=a%2Fb:c#top\n") == DATA


def test_proxy_variables_are_ignored(web, monkeypatch):
    web.pages["/a"] = DATA
    with WebServer() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert (fetch(f"{web.url}/a"), proxy.asked) == (DATA, [])


def test_a_certificate_must_be_trusted(web):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    web.socket = context.wrap_socket(web.socket, server_side=True)
    assert "TLS" in fetch(f"https://127.0.0.1:{web.port}/a")


def test_a_failure_names_its_cause_and_not_the_url(web):
    web.pages["/cut"] = lambda request: request.answer(200, DATA, content_length="9999")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"{web.url}/gone?token=hush": "status 404",
            f"{web.url}/cut": "connection",
            f"http://127.0.0.1:{closed.getsockname()[1]}/hush": "connection",
            "http://127.0.0.1:hush/": "not valid",
            "http://[hush/": "not valid",
            "http:///hush": "no http or https",
            f"file:///{'hush/' * 5000}": "more than 16384 characters",
            "s3://hush/a.png": "scheme 's3'",
        }
        for url, cause in causes.items():
            assert cause in fetch(url) and "hush" not in fetch(url)


def test_sizes_are_limited(web):
    def endless(request):
        request.answer(200)
        try:
            while not web.is_closing.is_set():
                request.wfile.write(DATA * 100)
        except OSError:
            pass

    packed = gzip.compress(bytes(10**6))
    web.pages = {"/endless": endless, "/packed": lambda it: it.answer(200, packed, content_encoding="gzip")}
    assert "--max-media-bytes" in fetch(f"{web.url}/endless", max_media_bytes=10**5)
    assert fetch(f"{web.url}/packed") == packed
    web.pages = {f"/{number}": DATA for number in range(3)}
    urls = [web.url + path for path in web.pages]
    results = fetch_all(urls, allowed_media_domains="127.0.0.1", max_queued_body_bytes=2 * len(DATA))
    assert results.count(DATA) == 2 and any("--max-queued-body-bytes" in str(each) for each in results)


def test_a_silent_server_is_given_up(web):
    web.pages["/silent"] = lambda request: web.is_closing.wait()
    assert "--media-fetch-timeout" in fetch(f"{web.url}/silent", media_fetch_timeout=0.05)
