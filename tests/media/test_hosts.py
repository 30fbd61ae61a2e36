"""The rules on hosts, as pure functions. Nothing here resolves a name or opens a connection."""

from ipaddress import ip_address

import pytest

from app.errors import StartupError
from app.media.media_items import MediaError
from app.media.sources import AllowedHosts, is_public

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822", "2002:5db8:d822::1"]
PRIVATE = [
    *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.100.100.200"),
    *("169.254.169.254", "168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255"),
    *("::", "::1", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff02::1", "2001:db8::1"),
    # An IPv4 address inside an IPv6 one: mapped, compatible, translated, NAT64, 6to4 and Teredo.
    *("::ffff:127.0.0.1", "::ffff:a9fe:a9fe", "::10.0.0.1", "::ffff:0:10.0.0.1", "64:ff9b::10.0.0.1"),
    *("64:ff9b:1::1", "2002:a00:1::1", "2001:0:4136:e378:8000:63bf:f5ff:fffe"),
]


def allows(entries, host, address):
    hosts = AllowedHosts(entries.split())
    try:
        hosts.check_host(host)
        hosts.check_address(host, address)
    except MediaError as error:
        assert "--allowed-media-domains" in error.message
        return False
    return True


def test_a_star_allows_public_addresses_only():
    assert [address for address in PUBLIC + PRIVATE if allows("*", "cdn.example", address)] == PUBLIC
    assert [address for address in PUBLIC + PRIVATE if allows("*", address, address)] == PUBLIC
    assert [address for address in PUBLIC + PRIVATE if is_public(ip_address(address))] == PUBLIC


@pytest.mark.parametrize(
    ("entries", "host", "address", "allowed"),
    [
        ("", "cdn.example", PUBLIC[0], False),
        ("CDN.example.", "cdn.example", PUBLIC[0], True),
        ("cdn.example", "cdn.example.", PUBLIC[0], True),
        ("cdn.example", "a.cdn.example", PUBLIC[0], False),
        ("cdn.example", "cdn.example.evil.example", PUBLIC[0], False),
        ("*.cdn.example", "a.b.cdn.example", PUBLIC[0], True),
        ("*.cdn.example", "evilcdn.example", PUBLIC[0], False),
        ("*.cdn.example", "a.cdn.example", "10.0.0.5", False),
        ("bücher.example", "xn--bcher-kva.example", PUBLIC[0], True),
        ("minio.internal", "minio.internal", "10.0.0.5", True),
        ("minio.internal", "minio.internal", "169.254.169.254", False),
        ("minio.internal", "minio.internal", "::ffff:169.254.169.254", False),
        ("10.0.0.5", "10.0.0.5", "10.0.0.5", True),
        ("10.0.0.5", "minio.internal", "10.0.0.5", False),
        ("* 10.0.0.5", "minio.internal", "10.0.0.5", True),
        ("* 10.0.0.5", "10.0.0.6", "10.0.0.6", False),
        ("[fd00::5]", "fd00:0::5", "fd00::5", True),
    ],
)
def test_what_an_entry_allows(entries, host, address, allowed):
    assert allows(entries, host, address) == allowed


@pytest.mark.parametrize("entry", ["https://cdn.example", "cdn.example:9000", "cdn.example/a", "cdn.*", "."])
def test_an_entry_that_could_never_match_stops_the_start(entry):
    with pytest.raises(StartupError, match="no scheme, port or path"):
        AllowedHosts([entry])
