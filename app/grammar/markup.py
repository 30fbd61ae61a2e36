"""A family's markers as the parser will look for them: by id where they are tokens, otherwise as text."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from app.engine.grammar_matcher import Tokens
from app.grammar.rules import Rules, Symbol, Symbols, literal


class MarkupRules:
    """`markers` are the tokens that are markers, or parts of markers."""

    def __init__(self, rules: Rules, tokens: Tokens, markers: Collection[int]) -> None:
        self.rules = rules
        self.tokens = tokens
        self._ids = {tokens.vocabulary.pieces[token].decode(): token for token in markers}
        longest_first = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._split = re.compile(f"({'|'.join(longest_first) or '(?!)'})").split

    def spell(self, text: str) -> list[Symbol]:
        symbols: list[Symbol] = []
        for part in self._split(text):
            if part in self._ids:
                symbols.append(f"<[{self.tokens.twins[self._ids[part]]}]>")
            else:
                symbols += map(literal, part)
        if len(symbols) > 1:
            return [self.rules.choice(symbols)]
        return symbols

    def tokens_in(self, text: str) -> list[int]:
        return [self._ids[part] for part in self._split(text) if part in self._ids]

    def plain(self, markers: Iterable[str]) -> list[str]:
        """Those that ordinary text could spell. The others hold a token, and that is sealed."""
        return sorted({text for text in markers if text.strip() and not self.tokens_in(text)})

    def beside_text(
        self, options: Iterable[Symbols], stops: Sequence[str], after: Symbol = ""
    ) -> list[Symbols]:
        """The same options, for a place where text may run that holds none of the `stops`.

        The lexer would take the "</think" of a closer for more of that text, and fail at the ">". So the
        markup at the head of each option becomes one terminal, up to the end of a stop, where the text drops
        out. If the options come `after` the text, that is part of the terminal too.
        """
        rests: dict[str, list[Symbols]] = defaultdict(list)
        waiting = [("", option) for option in options]
        while waiting:
            head, rest = waiting.pop()
            self.rules.spend(1)
            if not rest or any(stop in head for stop in stops):
                rests[head].append(rest)
            elif rest[0].startswith('"'):
                waiting.append((head + json.loads(rest[0]), rest[1:]))
            elif self.rules.options.get(rest[0]):
                waiting += [(head, [*option, *rest[1:]]) for option in self.rules.options[rest[0]]]
            else:
                rests[head].append(rest)
        joined: list[Symbols] = []
        for head, following in rests.items():
            first = self.rules.terminal(f"{after} {literal(head)}") if after else literal(head)
            joined.append([first, self.rules.choice(*following)])
        return joined
