"""One result, and nothing lost or invented, for any grouping and any truncation."""

import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.chat import PUT, spelled, streamed, whole
from tests.support.replay import saying

PROSE = [
    "Tide",
    " tables",
    "\n",
    "\n\n",
    " ",
    "é",
    "🦜",
    "<",
    "</",
    "think>",
    "@@",
    "end",
    '"',
    "\\",
    "\u2028",
]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</parameter>", "}"]
CALLS = {
    "hermes": '<tool_call>\n{"name": "put", "arguments": {"path": "a 🦜\\n", "n": 12}}\n</tool_call>',
    "xml": "<tool_call>\n<function=put>\n<parameter=path>\na 🦜\n</parameter>\n</function>\n</tool_call>",
}
examples = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
limits = st.none() | st.integers(1, 40)


@examples
@given(data=st.data(), name=st.sampled_from(list(CALLS)), step=st.integers(2, 9), max_tokens=limits)
def test_a_stream_in_any_steps_is_the_whole_reply(hermes, xml, data, name, step, max_tokens):
    server = {"hermes": hermes, "xml": xml}[name]
    pieces = data.draw(
        st.lists(st.sampled_from([*PROSE, *MARKUP, *[CALLS[name]] * 3]), min_size=1, max_size=12)
    )
    fields = {
        "tools": [PUT],
        "max_tokens": max_tokens,
        "stop": data.draw(st.sampled_from([None, "@@end", [" t", "\n\n"]])),
        "logprobs": data.draw(st.booleans()),
        "logprobs_scope": data.draw(st.sampled_from(["answer", "all"])),
        "return_token_ids": data.draw(st.booleans()),
    }
    expected = whole(server, saying(pieces), **fields)
    assert streamed(server, saying(pieces, step=1), **fields) == expected
    assert streamed(server, saying(pieces, step=step), **fields) == expected


@examples
@given(pieces=st.lists(st.sampled_from(PROSE + MARKUP), min_size=1, max_size=14), max_tokens=limits)
def test_without_tools_all_but_the_block_and_its_framing_arrives(xml, pieces, max_tokens):
    fields = {"max_tokens": max_tokens, "logprobs": True}
    everything = streamed(xml, saying(pieces, step=3), logprobs_scope="all", **fields)["logprobs"]["content"]
    written = [entry for entry in everything if entry["token"] != "<|im_end|>"]
    closer = next((at for at, entry in enumerate(written) if entry["token"] == "</think>"), len(written))
    reasoning, answer = spelled(written[:closer]).strip("\n"), spelled(written[closer + 1 :]).lstrip("\n")

    reply = streamed(xml, saying(pieces, step=2), **fields)
    # A model may repeat the opener that the prompt has already written.
    assert reply["reasoning"] in (reasoning, re.sub(r"^\s*<think>\n*", "", reasoning))
    if not reply["content_fallback"]:
        # Where the answer is due, a second closer or an empty block is dropped.
        answer = re.sub(r"^(\s*(<think>\s*)?</think>)+\n*", "", answer)
        assert reply["content"] == answer
        assert spelled(reply["logprobs"].get("content", [])).lstrip("\n") == answer
