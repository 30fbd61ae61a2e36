"""Finds out whether a request's own bans on tokens leave its grammar no way to end."""

import numpy as np

from app.engine.grammar import Grammar, Restrictions
from app.engine.grammar_matcher import Matcher, Tokens, mask_of

MAX_STEPS = 200


def is_blocked(tokens: Tokens, grammar: Grammar, restrictions: Restrictions) -> bool:
    """Searches the outputs that remain. True only if there are few, and each of them runs into a dead end."""
    matcher = Matcher(tokens, grammar, restrictions.stops)
    pieces = tokens.vocabulary.pieces
    usable = np.full(tokens.words, -1, np.int32)
    if restrictions.allowed is not None:
        usable = mask_of(restrictions.allowed, tokens.words)
    # Different tokens that spell one text lead to one state, unless a bad word has begun in them.
    context = max(map(len, restrictions.bad_words), default=1) - 1
    waiting: list[list[int]] = [[]]
    seen: set[object] = set()
    while waiting:
        path = waiting.pop()
        if len(path) >= restrictions.max_tokens or len(seen) > MAX_STEPS:
            return False
        matcher.advance(path)
        banned = [word[-1] for word in restrictions.bad_words if _ends_with(path, word[:-1])]
        mask = matcher.mask() & usable & ~mask_of(banned, tokens.words)
        following = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if len(following) > MAX_STEPS or not restrictions.stops.isdisjoint(following):
            return False
        matcher.rollback(len(path))
        for longer in ([*path, token] for token in following):
            state = b"".join(pieces[token] for token in longer), *longer[max(len(longer) - context, 0) :]
            if state not in seen:
                seen.add(state)
                waiting.append(longer)
    return True


def _ends_with(path: list[int], ending: list[int]) -> bool:
    return not ending or path[-len(ending) :] == ending
