"""Numbers within a schema's bounds. None may go on for ever, and none overflows a float.

The bounds are ours because llguidance's forbid valid numbers: 0.2 under a maximum of 0.25, for one.
"""

import math
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from app.grammar.rules import Rules, Symbol, json_scalar
from app.grammar.shapes import Shape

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
