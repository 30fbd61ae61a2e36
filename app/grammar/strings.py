"""What a schema asks of a string: as JSON, which llguidance compiles, and as bare text."""

from collections.abc import Callable
from typing import Any

from app.grammar.patterns import translate
from app.grammar.rules import ANY_TEXT, NO_TEXT, Symbol, TooLarge, counts, json_scalar
from app.grammar.shapes import Shape

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,20})?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_UUID = "(?i)[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-%s[0-9a-f]{3}-[0-9a-f]{12}"
# llguidance has a 29th of February in every year and a 60th second in every minute, and no UUID versions.
_OWN_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "uuid": _UUID % ("[0-9a-f]", "[0-9a-f]"),
    **{f"uuid{version}": _UUID % (version, "[89ab]") for version in range(1, 9)},
}
# llguidance has these only in JSON. Bare text keeps to an outline, and the validator does the rest.
_OUTLINES = {
    "duration": r"P[\dYMWDTHS]+",
    "email": r"[!-?A-~]+@[!-?A-~]+",
    "hostname": "[A-Za-z0-9.-]+",
    "ipv4": r"\d{1,3}(\.\d{1,3}){3}",
    "ipv6": "[0-9A-Fa-f:.]{2,45}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-~]*",
}
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# llguidance's lacks the addresses that end in an IPv4 one.
_IPV6 = {"anyOf": [{"format": "ipv6"}, {"pattern": rf"^(::|::ffff:|64:ff9b::){_BYTE}(\.{_BYTE}){{3}}$"}]}
# Only the validator knows these. Any other format, such as pydantic's "path", is a mere annotation.
_RELAXED_FORMATS = {
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
_LENGTHS = ("minLength", "maxLength")


def is_free(shape: Shape) -> bool:
    """Whether any text will do."""
    return not (_regexes(shape) or _outlined(shape)) and shape.limits("Length") == (0, None)


def json_string(shape: Shape) -> str:
    least, most = shape.limits("Length")
    counts(least, most)
    terms: list[dict[str, Any]] = [{"pattern": f"^{regex}$"} for regex in _regexes(shape)]
    terms += [_IPV6 if name == "ipv6" else {"format": name} for name in _outlined(shape)]
    terms.append({"minLength": least} if most is None else {"minLength": least, "maxLength": most})
    return json_scalar({"type": "string", "allOf": terms})


def bare_string(shape: Shape) -> str:
    """An expression for the text itself."""
    outlines = [translate(_OUTLINES[name], search=False).regex for name in _outlined(shape)]
    terms = [f"/{regex}/u" for regex in (*_regexes(shape), *outlines)]
    least, most = shape.limits("Length")
    if most is not None and least > most:
        return NO_TEXT
    if least or most is not None:
        terms.append(f"/.{counts(least, most)}/su")
    return " & ".join(terms) or ANY_TEXT


def within_limits(shape: Shape, make: Callable[[Shape], Symbol]) -> Symbol:
    """Where llguidance finds a string's keywords too costly together, they are relaxed in turn."""
    counts(*shape.limits("Length"))
    for keywords in (_LENGTHS, ("pattern",)):
        try:
            return make(shape)
        except TooLarge:
            shape.relax(*keywords)
            shape = shape.without(*keywords)
    return make(shape)


def _regexes(shape: Shape) -> list[str]:
    patterns = [translate(pattern, search=True) for pattern in shape.all("pattern")]
    if any(pattern.lacks for pattern in patterns):
        shape.relax("pattern")
    formats = shape.all("format")
    if not _RELAXED_FORMATS.isdisjoint(formats):
        shape.relax("format")
    patterns += [translate(_OWN_FORMATS[name], search=False) for name in formats if name in _OWN_FORMATS]
    return [pattern.regex for pattern in patterns]


def _outlined(shape: Shape) -> list[str]:
    names = [name for name in shape.all("format") if name in _OUTLINES]
    if names:
        # Even llguidance's are not exact: it knows no limit on a host name's length, for one.
        shape.nodes[0].document.needs_validation = True
    return names
