"""The rules for numbers and strings that fit a schema.

The bounds are ours because llguidance's forbid valid numbers: 0.2 under a maximum of 0.25, for one.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from app.grammar.regexes import translate
from app.grammar.rules import ANY_TEXT, NO_TEXT, Rules, Symbol, TooLarge, counts, json_scalar
from app.grammar.typed_schemas import Shape

_DIGITS = 20
_PLACES = 25
_LARGEST = 10**_DIGITS
_WHOLE = f"-?(0|[1-9][0-9]{{0,{_DIGITS - 1}}})"
_MANTISSA = rf"[1-9](\.[0-9]{{1,{_PLACES}}})?[eE]"
_POWERS = range(-30, 31)
_MAX_LISTED = 1000


class Bound(NamedTuple):
    """A lower bound. An upper one is the lower bound of the negated number."""

    value: Fraction
    is_exclusive: bool


def number_rule(rules: Rules, shape: Shape) -> Symbol:
    low = _bound(shape, "minimum", "exclusiveMinimum", 1)
    high = _bound(shape, "maximum", "exclusiveMaximum", -1)
    step = _step(shape)
    if step is None:
        plain = _within(rf"/{_WHOLE}(\.[0-9]{{1,{_PLACES}}})?/", low, high)
        return _terminal(rules, " | ".join([plain, *_exponents(low, high)]), low, high)
    if step.numerator == 1 and str(step.denominator).rstrip("0") == "1":
        places = min(len(str(step.denominator)) - 1, _PLACES)
        fraction = rf"(\.[0-9]{{1,{places}}}0{{0,3}})?" if places else ""
        return _terminal(rules, _within(f"/{_WHOLE}{fraction}/", low, high), low, high)
    if multiples := _multiples(rules, step, low, high):
        return multiples
    shape.relax("multipleOf")
    return number_rule(rules, shape.without("multipleOf"))


def _terminal(rules: Rules, expression: str, low: Bound | None, high: Bound | None) -> Symbol:
    return rules.tried(expression) if low and high else rules.terminal(expression)


def _exact(number: float) -> Fraction:
    """The number as the client wrote it, not as the nearest float."""
    return Fraction(str(number))


def _bound(shape: Shape, inclusive: str, exclusive: str, sign: int) -> Bound | None:
    bounds = [Bound(sign * _exact(value), is_exclusive=False) for value in shape.all(inclusive)]
    for value in shape.all(exclusive):
        if shape.type == "number" and 0 < abs(value) < _LARGEST:
            # The number must differ from the bound even after it is read as a float.
            nearest = math.nextafter(sign * value, math.inf)
            bounds.append(Bound(_exact(nearest), is_exclusive=False))
        else:
            bounds.append(Bound(sign * _exact(value), is_exclusive=True))
    tightest = max(bounds, default=None)
    if tightest and tightest.value >= _LARGEST:
        shape.relax(inclusive, exclusive)
        return None
    return tightest


def _step(shape: Shape) -> Fraction | None:
    steps = [_exact(step) for step in shape.all("multipleOf")]
    if shape.type == "integer":
        steps.append(Fraction(1))
    if not steps:
        return None
    return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))


def _within(numbers: str, low: Bound | None, high: Bound | None) -> str:
    sides = [(low, "", "-"), (high, "-", "")]
    terms = [_from(bound, *signs) for bound, *signs in sides if bound and bound.value > -_LARGEST]
    return " & ".join([numbers, *terms])


def _from(bound: Bound, plus: str, minus: str) -> str:
    """The numbers that meet a lower bound. With the signs exchanged, those that meet an upper one."""
    if bound.value > 0 or (bound.value == 0 and bound.is_exclusive):
        return f"/{plus}({_above(bound.value, or_equal=not bound.is_exclusive)})/"
    too_low = _above(-bound.value, or_equal=bound.is_exclusive)
    return f"~/{minus}({too_low})/"


def _above(bound: Fraction, *, or_equal: bool) -> str:
    """Of unsigned numbers, those with more whole digits, or with a greater digit where they first differ."""
    scaled = bound * 10**_PLACES
    digits = f"{math.floor(scaled):0{_PLACES + 1}}"
    whole, fraction = digits[:-_PLACES], digits[-_PLACES:].rstrip("0")
    options = [f"[0-9]{{{len(whole) + 1}}}.*", rf"{whole}\.{fraction}0*[1-9].*"]
    for at, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}.*")
    for at, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:at]}[{int(digit) + 1}-9].*")
    if or_equal and scaled.denominator == 1:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return "|".join(options)


def _exponents(low: Bound | None, high: Bound | None) -> list[str]:
    """A number may have an exponent where every number with that exponent is within bounds."""
    if not low and not high:
        return [f"/-?{_MANTISSA}[+-]?[0-9]{{1,2}}/"]
    options = []
    for sign, near, far in (("", low, high), ("-", high, low)):
        powers = list(_POWERS)
        if near and near.value > 0:
            powers = [power for power in powers if float(near.value) < 10.0**power]
        if far and -far.value < _LARGEST**2:
            powers = [power for power in powers if 10.0 ** (power + 1) < -float(far.value)]
        spelled = [f"-0?{-power}" if power < 0 else rf"\+?0?{power}" for power in powers]
        if spelled:
            options.append(f"/{sign}{_MANTISSA}({'|'.join(spelled)})/")
    return options


def _multiples(rules: Rules, step: Fraction, low: Bound | None, high: Bound | None) -> Symbol | None:
    """None if there are too many to list, and the step is not a whole number that llguidance can take."""
    first, last = _first_multiple(step, low), -_first_multiple(step, high)
    if low and high and last - first < _MAX_LISTED:
        listed = [Decimal(count * step.numerator) / step.denominator for count in range(first, last + 1)]
        texts = [f"{value:f}".replace(".", r"\.") for value in listed]
        zeros = [text + ("0{0,3}" if "." in text else r"(\.0{1,3})?") for text in texts]
        if step.denominator > 1:
            texts = zeros
        return rules.terminal(f"/{'|'.join(texts)}/") if texts else rules.never
    if step.denominator > 1 or step > _MAX_LISTED:
        return None
    # llguidance's own multiples have no sign.
    options = []
    for sign, least, most in (("", max(first, 0), last), ("-", max(-last, 1), -first)):
        bounds = {"minimum": int(least * step), "maximum": int(most * step)}
        if least <= most:
            unsigned = rules.choice([json_scalar({"type": "integer", "multipleOf": int(step), **bounds})])
            options.append([f'"{sign}"', unsigned])
    return rules.choice(*options)


def _first_multiple(step: Fraction, bound: Bound | None) -> int:
    """llguidance reads a bound as a float, which is exact for 15 digits."""
    if bound is None or bound.value < -(10**15):
        return math.ceil(-(10**15) / step)
    if bound.is_exclusive:
        return math.floor(bound.value / step) + 1
    return math.ceil(bound.value / step)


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
