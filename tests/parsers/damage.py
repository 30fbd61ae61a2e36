"""Valid calls with one marker dropped, doubled or misplaced, and what may become of them."""

import json
import re
from typing import NamedTuple

from parsers import BareKeys, Elements, Parser, Tagged
from parsers.families import BUILT_IN
from tests.parsers.generated import schema_of

PUT = ("put", {"path": "docs/a.txt", "text": "Hello, world"})
PLAN = (
    "plan",
    {
        "level": 4,
        "ratio": -1.5,
        "dry": True,
        "note": "so",
        "tags": ["red", "blue"],
        "at": {"x": 1, "y": "up"},
    },
)
PING = ("ping", {})
REPLIES = ([PUT], [PLAN], [PING], [PUT, PING, ("dim", {"level": 7})])
FORMATS = list({id(family.calls): family for family in reversed(BUILT_IN) if family.calls}.values())
_TAG = r"<[^<>\n]+>|\[[A-Z_]+\]|```(?:json)?"


def _required(value):
    if not isinstance(value, dict):
        return schema_of(value)
    properties = {key: _required(item) for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value)}


TOOLS = {name: _required(arguments) for reply in REPLIES for name, arguments in reply}
ACCEPTABLE = ("recovered", "partly", "unfinished", "text")


class Damaged(NamedTuple):
    kind: str
    text: str
    calls: list


def marker_pattern(syntax):
    """A marker is a whole tag, with any name or key in it, or a closer that is made of several."""
    style = syntax.arguments
    texts = [syntax.section_opener, syntax.opener, syntax.closer, syntax.section_closer]
    if isinstance(style, Elements):
        return re.compile(f"({re.escape(style.prefix)}<[^<>]+>)")
    if isinstance(style, Tagged):
        texts.append(style.closer)
    if isinstance(style, BareKeys):
        texts.append(style.quote)
    lines = {line.strip() for text in texts for line in text.split("\n") if line.strip()}
    if syntax.unmarked:
        # Such a family has no tags, so its brackets stand in for them.
        return re.compile(r"(^[\[{]|[\]}]$|(?<=\)),|(?<=}});)")
    own = [line for line in lines if len(line) > 2 and not re.search(r"[\[\]]", line)]
    return re.compile(f"({'|'.join([*map(re.escape, sorted(own, key=len, reverse=True)), _TAG])})")


def damaged(family):
    """A misplaced marker changes places with the text or the marker on one side of it."""
    pattern = marker_pattern(family.calls)
    for calls in REPLIES:
        whole = family.write_calls([(*call, None) for call in calls])
        pieces = [piece for piece in pattern.split(whole) if piece]
        for at, piece in enumerate(pieces):
            if not pattern.fullmatch(piece):
                continue
            rest = pieces[:at] + pieces[at + 1 :]
            yield Damaged("dropped", "".join(rest), calls)
            yield Damaged("doubled", "".join([*pieces[:at], piece, *pieces[at:]]), calls)
            for place in _places_beside(rest, at):
                text = "".join([*rest[:place], piece, *rest[place:]])
                if not _reads_two_ways(family.calls, text):
                    yield Damaged("misplaced", text, calls)


def _reads_two_ways(syntax, text):
    """A quote after the last brace may as well end a string that holds one, in a call that lacks it."""
    return isinstance(syntax.arguments, BareKeys) and f"}}{syntax.arguments.quote}{syntax.closer}" in text


def _places_beside(pieces, at):
    solid = [place for place, piece in enumerate(pieces) if piece.strip()]
    return [place for place in solid if place < at][-1:] + [place + 1 for place in solid if place >= at][:1]


def outcome(family, case, parsed):
    """What became of a damaged reply. With `partly`, some calls are recovered and the others are text."""
    pattern = marker_pattern(family.calls)
    found = []
    for call in parsed.calls:
        try:
            arguments = json.loads(call.arguments)
        except ValueError:
            continue
        if any(map(pattern.search, _texts(arguments))):
            return "markup"
        if (call.name, arguments) not in case.calls:
            return "wrong"
        found.append((call.name, arguments))
    if len(parsed.calls) == len(case.calls) and pattern.search(parsed.content):
        return "leaked"
    if len(found) < len(parsed.calls):
        return "unfinished"
    if found == case.calls:
        return "recovered"
    if found:
        return "partly"
    return "text"


def _texts(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [str(value)]


def parse(family, text, tokenizer, seed):
    return Parser(family, tokenizer.vocabulary, tools=TOOLS).parse(tokenizer.encode(text, seed))
