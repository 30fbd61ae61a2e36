import json

import msgspec

from logprobs import Entry, TokenText
from tests.logprobs.plain import plain_objects

TOKEN_TEXT = TokenText([b"<s>", b" a", b"\xf0\x9f", b"\xa6\x9c", b'"'])


def test_objects_carry_true_bytes_even_for_part_of_a_character():
    objects = TOKEN_TEXT.objects([Entry(2, -0.5, 1, [4, 99], [-1.0, -2.0])])
    assert json.loads(msgspec.json.encode(objects)) == [
        {
            "token": "\ufffd",
            "bytes": [240, 159],
            "logprob": -0.5,
            "top_logprobs": [
                {"token": '"', "bytes": [34], "logprob": -1.0},
                {"token": "", "bytes": [], "logprob": -2.0},
            ],
        }
    ]


def test_labels_tell_fragments_apart():
    assert [TOKEN_TEXT.label(token) for token in (1, 2, 3, 99)] == [
        " a",
        "bytes:\\xf0\\x9f",
        "bytes:\\xa6\\x9c",
        "token_id:99",
    ]


def test_offsets_skip_what_the_tokenizer_added():
    assert TOKEN_TEXT.offsets([0, 1, 2, 3, 1], "a🦜 a") == [0, 0, 1, 1, 2]


def test_objects_equal_their_plain_form():
    entries = [Entry(token, -0.5, 1, [*range(token)], [-1.5] * token) for token in range(7)]
    assert json.loads(msgspec.json.encode(TOKEN_TEXT.objects(entries))) == plain_objects(TOKEN_TEXT, entries)
