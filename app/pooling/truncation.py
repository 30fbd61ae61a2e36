"""Cutting token ids to a length, from either side."""

from app.prompt import Side


def cut(items: list[int], keep: int, side: Side) -> list[int]:
    """`side` is the one that is taken away."""
    if side == "left":
        return items[max(len(items) - keep, 0) :]
    return items[:keep]


def cut_pair(first: list[int], second: list[int], keep: int, side: Side) -> tuple[list[int], list[int]]:
    """Take from the longer of the two until `keep` tokens are left, as transformers' `longest_first` does."""
    if len(first) + len(second) <= keep:
        return first, second
    for_shorter = min(len(first), len(second), keep // 2)
    for_first = keep - for_shorter if len(first) > len(second) else for_shorter
    return cut(first, for_first, side), cut(second, keep - for_first, side)
