"""The socket on which all front-ends accept connections."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

from app.errors import StartupError
from app.settings import Settings


@contextlib.contextmanager
def listening(settings: Settings) -> Iterator[tuple[socket.socket, str]]:
    """The socket, and the URL that clients give."""
    scheme = "https" if settings.ssl_certfile else "http"
    if not settings.uds:
        listener = _on_port(settings.host, settings.port)
        yield listener, f"{scheme}://{_host_in_url(settings.host)}:{listener.getsockname()[1]}"
        return
    path = Path(settings.uds)
    listener = _on_path(path)
    try:
        yield listener, f"{scheme}://localhost"
    finally:
        listener.close()
        _remove_if_stale(path)


def _on_port(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Can't listen on {host}:{port}: {reason}. See --host and --port.") from None


def _host_in_url(host: str) -> str:
    if host in ("", "0.0.0.0", "::"):
        return "localhost"
    return f"[{host}]" if ":" in host else host


def _on_path(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        _remove_if_stale(path)
        listener.bind(str(path))
    except OSError as error:
        listener.close()
        raise StartupError(f"Can't listen on {path}: {error.strerror or error}. See --uds.") from None
    listener.listen(socket.SOMAXCONN)
    return listener


def _remove_if_stale(path: Path) -> None:
    """A server that was killed leaves its socket's file. Any other file, or a socket in use, stays."""
    if not path.is_socket():
        return
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink(missing_ok=True)
