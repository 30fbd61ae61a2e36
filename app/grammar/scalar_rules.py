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
from app.grammar.typed_schemas import TypedSchema

_MAX_DIGITS = 20
_MAX_PLACES = 25
_NUMBER_LIMIT = 10**_MAX_DIGITS
_WHOLE = f"-?(0|[1-9][0-9]{{0,{_MAX_DIGITS - 1}}})"
_MANTISSA = rf"[1-9](\.[0-9]{{1,{_MAX_PLACES}}})?[eE]"
_POWERS = range(-30, 31)
# Up to this many multiples of a `multipleOf` are listed one by one.
_MAX_LISTED = 1000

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


class _Bound(NamedTuple):
    """A number's lower bound. An upper one is the lower bound of the negated number."""

    value: Fraction
    is_exclusive: bool


def number_rule(rules: Rules, typed: TypedSchema) -> Symbol:
    """The symbol for the numbers that meet a schema's bounds and `multipleOf`."""
    low = _bound(typed, "minimum", "exclusiveMinimum", 1)
    high = _bound(typed, "maximum", "exclusiveMaximum", -1)
    step = _step(typed)
    if step is None:
        plain = _within(rf"/{_WHOLE}(\.[0-9]{{1,{_MAX_PLACES}}})?/", low, high)
        return _terminal(rules, " | ".join([plain, *_exponents(low, high)]), low, high)
    if step.numerator == 1 and str(step.denominator).rstrip("0") == "1":
        places = min(len(str(step.denominator)) - 1, _MAX_PLACES)
        fraction = rf"(\.[0-9]{{1,{places}}}0{{0,3}})?" if places else ""
        return _terminal(rules, _within(f"/{_WHOLE}{fraction}/", low, high), low, high)
    if multiples := _multiples(rules, step, low, high):
        return multiples
    typed.relax("multipleOf")
    return number_rule(rules, typed.without("multipleOf"))


def _terminal(rules: Rules, expression: str, low: _Bound | None, high: _Bound | None) -> Symbol:
    return rules.checked(expression) if low and high else rules.terminal(expression)


def _exact(number: float) -> Fraction:
    """The number as the client wrote it, not as the nearest float."""
    return Fraction(str(number))


def _bound(typed: TypedSchema, inclusive: str, exclusive: str, sign: int) -> _Bound | None:
    """The tightest of a schema's bounds on one side. `sign` is 1 for the lower side, and -1 for the upper."""
    bounds = [_Bound(sign * _exact(value), is_exclusive=False) for value in typed.all(inclusive)]
    for value in typed.all(exclusive):
        if typed.type == "number" and 0 < abs(value) < _NUMBER_LIMIT:
            # The number must differ from the bound even after it is read as a float.
            nearest = math.nextafter(sign * value, math.inf)
            bounds.append(_Bound(_exact(nearest), is_exclusive=False))
        else:
            bounds.append(_Bound(sign * _exact(value), is_exclusive=True))
    tightest = max(bounds, default=None)
    if tightest and tightest.value >= _NUMBER_LIMIT:
        typed.relax(inclusive, exclusive)
        return None
    return tightest


def _step(typed: TypedSchema) -> Fraction | None:
    """The least common multiple of all `multipleOf`, counting 1 for an integer."""
    steps = [_exact(step) for step in typed.all("multipleOf")]
    if typed.type == "integer":
        steps.append(Fraction(1))
    if not steps:
        return None
    return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))


def _within(numbers: str, low: _Bound | None, high: _Bound | None) -> str:
    """An expression for those of the `numbers` that are within the bounds."""
    sides = [(low, "", "-"), (high, "-", "")]
    terms = [_from(bound, *signs) for bound, *signs in sides if bound and bound.value > -_NUMBER_LIMIT]
    return " & ".join([numbers, *terms])


def _from(bound: _Bound, plus: str, minus: str) -> str:
    """An expression for the numbers that meet a lower bound, or with the signs exchanged an upper one."""
    if bound.value > 0 or (bound.value == 0 and bound.is_exclusive):
        return f"/{plus}({_above(bound.value, or_equal=not bound.is_exclusive)})/"
    too_low = _above(-bound.value, or_equal=bound.is_exclusive)
    return f"~/{minus}({too_low})/"


def _above(bound: Fraction, *, or_equal: bool) -> str:
    """A regex for the unsigned numbers above a bound.

    Those have more whole digits, or a greater digit where they first differ.
    """
    scaled = bound * 10**_MAX_PLACES
    digits = f"{math.floor(scaled):0{_MAX_PLACES + 1}}"
    whole, fraction = digits[:-_MAX_PLACES], digits[-_MAX_PLACES:].rstrip("0")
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


def _exponents(low: _Bound | None, high: _Bound | None) -> list[str]:
    """Expressions for numbers with an exponent, where every number with that exponent is within bounds."""
    if not low and not high:
        return [f"/-?{_MANTISSA}[+-]?[0-9]{{1,2}}/"]
    options = []
    for sign, near, far in (("", low, high), ("-", high, low)):
        powers = list(_POWERS)
        if near and near.value > 0:
            powers = [power for power in powers if float(near.value) < 10.0**power]
        if far and -far.value < _NUMBER_LIMIT**2:
            powers = [power for power in powers if 10.0 ** (power + 1) < -float(far.value)]
        spelled = [f"-0?{-power}" if power < 0 else rf"\+?0?{power}" for power in powers]
        if spelled:
            options.append(f"/{sign}{_MANTISSA}({'|'.join(spelled)})/")
    return options


def _multiples(rules: Rules, step: Fraction, low: _Bound | None, high: _Bound | None) -> Symbol | None:
    """The symbol for the multiples of `step` within the bounds.

    None if there are too many to list, and the step is not a whole number that llguidance can take.
    """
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
    for sign, lowest, highest in (("", max(first, 0), last), ("-", max(-last, 1), -first)):
        bounds = {"minimum": int(lowest * step), "maximum": int(highest * step)}
        if lowest <= highest:
            unsigned = rules.choice([json_scalar({"type": "integer", "multipleOf": int(step), **bounds})])
            options.append([f'"{sign}"', unsigned])
    return rules.choice(*options)


def _first_multiple(step: Fraction, bound: _Bound | None) -> int:
    """The lowest factor of `step` that meets the bound. llguidance's floats are exact for 15 digits."""
    if bound is None or bound.value < -(10**15):
        return math.ceil(-(10**15) / step)
    if bound.is_exclusive:
        return math.floor(bound.value / step) + 1
    return math.ceil(bound.value / step)


def is_free(typed: TypedSchema) -> bool:
    """Whether a string's schema allows any text."""
    return not (_regexes(typed) or _outlined(typed)) and typed.limits("Length") == (0, None)


def json_string(typed: TypedSchema) -> str:
    """A `json_scalar` for the quoted strings that fit."""
    min_length, max_length = typed.limits("Length")
    counts(min_length, max_length)
    terms: list[dict[str, Any]] = [{"pattern": f"^{regex}$"} for regex in _regexes(typed)]
    terms += [_IPV6 if name == "ipv6" else {"format": name} for name in _outlined(typed)]
    terms.append(
        {"minLength": min_length}
        if max_length is None
        else {"minLength": min_length, "maxLength": max_length}
    )
    return json_scalar({"type": "string", "allOf": terms})


def bare_string(typed: TypedSchema) -> str:
    """An expression for the strings that fit, without quotes or escapes."""
    outlines = [translate(_OUTLINES[name], search=False).regex for name in _outlined(typed)]
    terms = [f"/{regex}/u" for regex in (*_regexes(typed), *outlines)]
    min_length, max_length = typed.limits("Length")
    if max_length is not None and min_length > max_length:
        return NO_TEXT
    if min_length or max_length is not None:
        terms.append(f"/.{counts(min_length, max_length)}/su")
    return " & ".join(terms) or ANY_TEXT


def within_limits(typed: TypedSchema, make: Callable[[TypedSchema], Symbol]) -> Symbol:
    """Make a string's symbol. While llguidance finds its keywords too costly, they are relaxed in turn."""
    counts(*typed.limits("Length"))
    for keywords in (_LENGTHS, ("pattern",)):
        try:
            return make(typed)
        except TooLarge:
            typed.relax(*keywords)
            typed = typed.without(*keywords)
    return make(typed)


def _regexes(typed: TypedSchema) -> list[str]:
    """The regexes that a string must all match: its patterns, and the formats that we define."""
    patterns = [translate(pattern, search=True) for pattern in typed.all("pattern")]
    if any(pattern.unsupported for pattern in patterns):
        typed.relax("pattern")
    formats = typed.all("format")
    if not _RELAXED_FORMATS.isdisjoint(formats):
        typed.relax("format")
    patterns += [translate(_OWN_FORMATS[name], search=False) for name in formats if name in _OWN_FORMATS]
    return [pattern.regex for pattern in patterns]


def _outlined(typed: TypedSchema) -> list[str]:
    """Those of a string's formats that llguidance defines."""
    names = [name for name in typed.all("format") if name in _OUTLINES]
    if names:
        # Even llguidance's are not exact: it knows no limit on a host name's length, for one.
        typed.nodes[0].document.needs_validation = True
    return names
