"""Which hosts and addresses media may be fetched from. Nothing here does I/O."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from app.errors import StartupError
from app.media.items import MediaError

Address = IPv4Address | IPv6Address

FLAG = "--allowed-media-domains"
NOT_FETCHED = "it could not be fetched"

_ENTRY = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
# All of IPv6 that is routed between networks. Python calls much of the rest global too.
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python takes these for public: the IETF's protocol assignments, and Azure's host agent.
_SPECIAL = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


class AllowedHosts:
    """An entry is a host's name, an address, `*.` and a domain, or `*`.

    A host that matches only a pattern must be public. One that is named may be private, such as an object
    store in the cluster. Clouds hand out credentials at link-local addresses, so only naming the address
    itself opens one of those.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._suffixes: set[str] = set()
        self._addresses: set[Address] = set()
        for entry in entries:
            self._add(entry)

    def check_host(self, host: str) -> None:
        """Before the host is resolved. `host` is in ASCII, as a URL has it."""
        name = _canonical(host)
        if name in self._names or name.endswith(tuple(self._suffixes)) or _address(name) in self._addresses:
            return
        raise MediaError(f"is at the host {name[:253]!r}, which {FLAG} does not allow.", NOT_FETCHED)

    def check_address(self, host: str, resolved: str) -> None:
        """For each address that an allowed host resolves to."""
        name, address = _canonical(host), _address(resolved)
        assert address is not None
        if address in self._addresses or is_public(address):
            return
        if name in self._names and not address.is_link_local:
            return
        complaint = f"is at the host {name[:253]!r}, whose address is not public. {FLAG} must name it."
        raise MediaError(complaint, NOT_FETCHED)

    def _add(self, entry: str) -> None:
        if (address := _address(entry.strip("[]"))) is not None:
            self._addresses.add(address)
            return
        try:
            name = _canonical(entry).encode("idna").decode()
        except UnicodeError:
            name = ""
        if not _ENTRY.fullmatch(name):
            raise StartupError(
                f"{FLAG}: {entry!r} is not a host. Give names or addresses, with no scheme, port or path."
            )
        if name.startswith("*"):
            self._suffixes.add(name.removeprefix("*"))
        else:
            self._names.add(name)


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        is_special = any(address in network for network in _SPECIAL)
        return address.is_global and not address.is_multicast and not is_special
    # A gateway turns these into a connection to the IPv4 address inside them.
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if address.sixtofour:
        return is_public(address.sixtofour)
    return address.is_global and address in _GLOBAL_UNICAST


def _canonical(host: str) -> str:
    return host.lower().removesuffix(".")


def _address(text: str) -> Address | None:
    """`::ffff:127.0.0.1` is `127.0.0.1`."""
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
