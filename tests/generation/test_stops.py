from hypothesis import given, settings
from hypothesis import strategies as st

from app.generation.delta_builder import StopFilter
from parsers import Event, Kind

words = st.text("ab\n", min_size=1, max_size=4)


def reference(text, stops, include):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(words, max_size=8), st.lists(words, min_size=1, max_size=3), st.booleans())
def test_the_match_that_completes_first_wins_however_the_text_is_cut(pieces, stops, include):
    stop_filter, events, at = StopFilter(stops, include), [], 0
    for piece in pieces:
        if stop_filter.matched is None:
            events += stop_filter.push(Event(Kind.CONTENT, piece, at, at := at + len(piece)))
    events += stop_filter.flush()
    text = "".join(pieces)
    assert ("".join(event.text for event in events), stop_filter.matched) == reference(text, stops, include)
    assert all(event.text == text[event.start : event.end] != "" for event in events)


def test_only_what_could_start_a_stop_string_is_held():
    stop_filter = StopFilter(["@@end"], include=False)
    assert [event.text for event in stop_filter.push(Event(Kind.CONTENT, "a@b@@", 0, 5))] == ["a@b"]
    assert stop_filter.settled == 3
