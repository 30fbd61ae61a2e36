"""Numbers within a schema's bounds. None may go on for ever, and none overflows a float."""

import math
from decimal import Decimal
from fractions import Fraction

from app.generation.constraints.pattern_rules import regex_rule
from app.generation.constraints.rules import Rules, Symbol, Unenforceable, literal
from app.generation.constraints.shapes import Shape, exact

_DIGITS = 19
_LARGEST = 10**_DIGITS - 1
_PLACES = 17
_MOST_LISTED = 1000


def number_rule(rules: Rules, shape: Shape) -> Symbol:
    step = _step(shape)
    if step and (step.numerator != 1 or str(step.denominator).rstrip("0") != "1"):
        return _multiples(rules, shape, step)
    places = len(str(step.denominator)) - 1 if step else _PLACES
    options = _decimals(*_scaled(shape, Fraction(1, 10**places)), places)
    if not step and not shape.bound("minimum") and not shape.bound("maximum"):
        options.append(rf"-?[1-9](\.[0-9]{{1,{_PLACES}}})?[eE][+-]?[0-9]{{1,2}}")
    return regex_rule(rules, "|".join(options)) if options else rules.choice()


def _step(shape: Shape) -> Fraction | None:
    steps = [*map(exact, shape.all("multipleOf")), *[Fraction(1)] * (shape.type == "integer")]
    if not steps:
        return None
    return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))


def _scaled(shape: Shape, unit: Fraction) -> tuple[int, int]:
    """The least and the greatest count of `unit` that are within bounds."""
    ends = []
    for name, sign in (("minimum", -1), ("maximum", 1)):
        value, exclusive = shape.bound(name) or (sign * _LARGEST, False)
        if exclusive and unit < 1:  # The number must differ from the bound even after it is read as a float.
            value = math.nextafter(value, -sign * math.inf)
        count = min(sign * exact(value), Fraction(_LARGEST)) / unit
        ends.append(sign * (math.ceil(count) - 1 if exclusive and unit >= 1 else math.floor(count)))
    return ends[0], ends[1]


def _decimals(low: int, high: int, places: int) -> list[str]:
    """Expressions for the numbers from `low` to `high`, both counted in units of the last decimal place."""
    negative = _unsigned(max(-high, 1), -low, places)
    return [f"-({'|'.join(negative)})"] * bool(negative) + _unsigned(max(low, 0), high, places)


def _unsigned(low: int, high: int, places: int) -> list[str]:
    options = []
    while low <= high:
        width = max(len(str(low)), places + 1)
        top = min(high, 10**width - 1)
        options.append(_digits(f"{low:0{width}}", f"{top:0{width}}", width - places))
        low = top + 1
    return options


def _digits(low: str, high: str, whole: int) -> str:
    """Strings of digits between two of one length, with a point after `whole` of them.

    Zeros at the end of the fraction may be left out.
    """
    if not low:
        return ""
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if (low, high) == ("0" + zeros, "9" + nines):
        places = len(low) - max(whole, 0)
        fraction = rf"(\.[0-9]{{1,{places}}})?" if whole >= 0 else f"[0-9]{{0,{places}}}"
        return f"[0-9]{{{whole}}}" * (whole > 0) + fraction * (places > 0)
    first, last, options = int(low[0]), int(high[0]), []
    if first == last:
        options.append(low[0] + _digits(low[1:], high[1:], whole - 1))
    else:
        if low[1:] != zeros:
            options.append(low[0] + _digits(low[1:], nines, whole - 1))
            first += 1
        if high[1:] != nines:
            options.append(high[0] + _digits(zeros, high[1:], whole - 1))
            last -= 1
        if first <= last:
            options.append(f"[{first}-{last}]" + _digits(zeros, nines, whole - 1))
    text = r"\." * (whole == 0) + f"({'|'.join(options)})"
    return f"({text})?" if whole <= 0 and not low.strip("0") else text


def _multiples(rules: Rules, shape: Shape, step: Fraction) -> Symbol:
    low, high = _scaled(shape, step)
    if high - low < _MOST_LISTED:
        values = (Decimal(count * step.numerator) / step.denominator for count in range(low, high + 1))
        return rules.choice(*([literal(f"{value:f}")] for value in values))
    most = math.floor(_LARGEST / step)
    if step.denominator == 1 and step <= 100 and low in (-most, 0, 1) and high == most:
        positive = _by_remainder(rules, int(step))
        return rules.choice([positive], *[['"0"']] * (low <= 0), *[['"-"', positive]] * (low < 0))
    raise Unenforceable(
        f"the multipleOf at {shape.path} needs a minimum and a maximum with at most {_MOST_LISTED} "
        "multiples between them"
    )


def _by_remainder(rules: Rules, step: int) -> Symbol:
    """Positive multiples. There is a rule for each remainder of the digits so far."""
    after = [rules.declare() for _ in range(step)]

    def digits(remainder: int, first: int) -> list[list[Symbol]]:
        return [[literal(str(digit)), after[(remainder * 10 + digit) % step]] for digit in range(first, 10)]

    for remainder, name in enumerate(after):
        rules.define(name, digits(remainder, 0) + [[]] * (remainder == 0))
    return rules.choice(*digits(0, 1))
