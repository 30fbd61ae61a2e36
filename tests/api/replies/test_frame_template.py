from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.replies.encoders import HOLE, FrameTemplate, sse

TEXTS = st.text() | st.text('%bsd"\\\0')


@settings(derandomize=True, deadline=None)
@given(fixed=TEXTS, text=TEXTS, number=st.integers(0, 2**40))
def test_a_filled_template_is_the_frame(fixed, text, number):
    def frame(first, second):
        return sse({"model": fixed, "delta": first, fixed + "!": [second]}, "event.name")

    assert FrameTemplate(frame(HOLE, number)).fill(text) == frame(text, number)
    assert FrameTemplate(frame(HOLE, HOLE)).fill_two(text, number) == frame(text, number)
