from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.replies.encoders import HOLE, PrebuiltEvent, StreamEvent

TEXTS = st.text() | st.text('%bsd"\\\0')


@settings(derandomize=True, deadline=None)
@given(fixed=TEXTS, text=TEXTS, number=st.integers(0, 2**40))
def test_a_prebuilt_event_once_filled_is_the_event(fixed, text, number):
    def event(first, second):
        return StreamEvent("event.name", {"model": fixed, "delta": first, fixed + "!": [second]})

    expected = StreamEvent("event.name", event(text, number).json())
    assert PrebuiltEvent(event(HOLE, number)).fill(text) == expected
    assert PrebuiltEvent(event(HOLE, HOLE)).fill_two(text, number) == expected
