"""Compares renderings piece by piece, so that no marker is cut in two and whitespace doesn't count."""

import re

# The forms of a marker: `<any|thing>`, `[ANY THING]`, `[[any]]`, `⟦any⟧` and `@@any@@`.
MARKER = re.compile(
    r"<[^<>\s]+>|<<[^<>\s]+>>|<<<[^<>\s]+>>>|\[\[/?[\w|:-]+\]\]|\[/?[\w|:-]+(?: \w+){0,4}\]"
    r"|[^\x00-\x7f\w\s]/?[\w|:-]+[^\x00-\x7f\w\s]|(?P<fence>[@#$%~^|!*=+§¤†]{1,3})/?[\w:-]+(?P=fence)"
)
# The other pieces are the start of a tag with attributes, a number, a word, or a single character.
_PIECE = re.compile(rf"{MARKER.pattern}|<[^<>\s=]+|\d+|[^\W\d]+|\S")
_TAG = re.compile(r"(?P<bracket>[^\w/]+)(?P<slash>/?)(?P<name>\w.*)")


def pieces(text: str) -> list[re.Match[str]]:
    """The text's markers, starts of tags, numbers, words and other characters."""
    return list(_PIECE.finditer(text))


def first_piece(text: str) -> str:
    found = _PIECE.search(text)
    return found[0] if found else ""


def markers(text: str) -> list[str]:
    return [piece[0] for piece in pieces(text) if is_marker(piece[0])]


def is_marker(text: str) -> bool:
    return bool(MARKER.fullmatch(text))


def closer_of(opener: str) -> str:
    """`</x>` for `<x>`, and `[/X]` for `[X]`. Nothing for a text that is no opening tag."""
    tag = _TAG.fullmatch(opener)
    if not tag or tag["slash"] or not is_marker(opener):
        return ""
    return f"{tag['bracket']}/{tag['name']}"


def opener_of(closer: str) -> str:
    """`<x>` for `</x>`. Nothing for a text that is no closing tag."""
    tag = _TAG.fullmatch(closer)
    if not tag or not tag["slash"]:
        return ""
    return tag["bracket"] + tag["name"]


def are_pair(opener: str, closer: str) -> bool:
    """Whether they are `<x>` and `</x>`, or differ in one word, as `<|x_start|>` and `<|x_end|>` do."""
    if opener == closer or opener_of(opener):
        return False
    if opener_of(closer):
        return closer == closer_of(opener)
    ours, theirs = (re.findall(r"[^\W_]+", marker) for marker in (opener, closer))
    differences = sum(first != second for first, second in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and differences <= min(len(ours) - 1, 1)


def squeezed(text: str) -> str:
    """The text without whitespace and quotes."""
    return re.sub(r"""[\s"']""", "", text)


def shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too."""
    ours, theirs = pieces(text), pieces(other)
    count = _matching(ours, theirs)
    # In `<|open|>think` and `<|open|>answer`, the marker belongs to the word that differs.
    if count and _joins_word(ours, count) and _joins_word(theirs, count):
        count -= 1
    return text[: ours[count - 1].end()] if count else ""


def shared_end(text: str, other: str) -> str:
    """The end of `text` that `other` has too."""
    ours, theirs = pieces(text)[::-1], pieces(other)[::-1]
    count = _matching(ours, theirs)
    # So does the marker in `think<|sep|>`, and the end of a tag whose start differs.
    if count and (_joins_word(ours, count) or _joins_word(theirs, count)):
        count -= 1
    shared = text[ours[count - 1].start() :] if count else ""
    return re.sub(r"""\A["'/]*>\s*(?=.*<)""", "", shared, flags=re.DOTALL)


def _matching(ours: list[re.Match[str]], theirs: list[re.Match[str]]) -> int:
    count = 0
    while count < min(len(ours), len(theirs)) and ours[count][0] == theirs[count][0]:
        count += 1
    return count


def _joins_word(found: list[re.Match[str]], at: int) -> bool:
    """Whether the piece at `at` is a word that touches a marker before it in the list."""
    if at == len(found):
        return False
    marker, word = found[at - 1], found[at]
    touches = marker.end() == word.start() or word.end() == marker.start()
    return touches and is_marker(marker[0]) and word[0].isidentifier()


def pattern(text: str) -> str:
    """A regular expression for the text, with any whitespace between its pieces."""
    return r"\s*".join(re.escape(piece[0]) for piece in pieces(text))


def starts_with(text: str, start: str) -> bool:
    return bool(re.match(r"\s*" + pattern(start), text))


def without_start(text: str, start: str) -> str:
    if not start.strip():
        return text
    return re.sub(rf"\A\s*{pattern(start)}", "", text)


def without_end(text: str, end: str) -> str:
    if not end.strip():
        return text
    return re.sub(rf"{pattern(end)}\s*\Z", "", text)


def between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]
