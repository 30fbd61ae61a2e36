"""A table while repairs are added to it."""

from dataclasses import replace

from parsers.machine.markers import Marker
from parsers.machine.table import Do, If, Rule, State, Table, When


class Draft:
    """Of the rules that match at one place the first wins, so a repair goes before or after a state's own."""

    def __init__(self, table: Table) -> None:
        self.states: dict[str, State] = dict(table)

    def prepend(self, name: str, *rules: Rule) -> None:
        self.set_rules(name, *rules, *self.states[name].rules)

    def append(self, name: str, *rules: Rule) -> None:
        self.set_rules(name, *self.states[name].rules, *rules)

    def set_rules(self, name: str, *rules: Rule) -> None:
        self.states[name] = replace(self.states[name], rules=rules)


def repair(marker: Marker, to: str, *do: Do, only: If | None = None, when: When | None = None) -> Rule:
    return Rule(marker, to, do, only, mends=True, when=when)


def redirected(rules: tuple[Rule, ...], old: str, new: str) -> tuple[Rule, ...]:
    """The rules, with those that led to the state `old` leading to `new`."""
    return tuple(replace(rule, to=new) if rule.to == old else rule for rule in rules)
