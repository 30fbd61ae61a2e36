"""Patterns for JSON Schema's string formats. Each admits only values that strict validators take too."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"
_N = r"\d{1,4}"
_CLOCK = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}D|{_N}M(?:{_N}D)?|{_N}Y(?:{_N}M(?:{_N}D)?)?)"
_HEX = "[0-9a-fA-F]"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = f"{_HEX}{{1,4}}"
_GROUPS = f"(?:{_GROUP}(?::{_GROUP}){{0,2}})?"
_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z][a-zA-Z]+"
_PATH = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})*"
_URI = rf"[a-z][a-z0-9]*://(?:{_DOMAIN}|localhost)(?::[1-9]\d{{0,3}})?(?:[/?]{_PATH})?(?:#{_PATH})?"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_CLOCK})?|{_CLOCK}|{_N}W)",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_DOMAIN}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"{_GROUP}(?::{_GROUP}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": _URI,
    "uuid": _uuid("[1-8]"),
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
}

# The same with every run bounded, for schemas that also give a maxLength, as pydantic's URLs do.
BOUNDED = {
    "email": r"[a-zA-Z0-9][\w+-]{0,15}(?:\.[\w+-]{1,15})?@(?:[a-zA-Z0-9]{1,16}\.){1,2}[a-zA-Z]{2,6}",
    "hostname": r"[a-zA-Z0-9]{1,16}(?:[.-][a-zA-Z0-9]{1,16}){0,2}",
    "uri": r"https?://[a-z0-9]{1,16}(?:[.-][a-z0-9]{1,16}){0,2}\.[a-z]{2,6}/[\w.~!$&'()*+,;=:@/?-]*",
}
