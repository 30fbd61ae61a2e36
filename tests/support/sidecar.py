"""The two legs of a request, as llm-d's routing sidecar makes them."""

from tests.support.replay import say, saying

_LIMITS = {"/v1/responses": ["max_output_tokens"]}
REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def prefill_leg(path, body):
    limits = dict.fromkeys(_LIMITS.get(path, ["max_tokens", "max_completion_tokens"]), 1)
    kept = {name: value for name, value in body.items() if name != "stream_options"}
    return kept | limits | {"stream": False, "kv_transfer_params": REMOTE_DECODE}


def decode_leg(body, prefill_reply):
    return body | {"kv_transfer_params": prefill_reply["kv_transfer_params"]}


def bodies(text):
    """By path, a request that makes the model write `text`."""
    return {
        "/v1/chat/completions": {"messages": saying(text), "min_tokens": 2},
        "/v1/completions": {
            "prompt": "Some words to fill a block or two. " * 5 + say(text),
            "max_tokens": 50,
        },
        "/v1/responses": {"input": say(text)},
        "/v1/messages": {"messages": saying(text), "max_tokens": 2000, "thinking": {"budget_tokens": 1024}},
    }


WHOLE = {
    "do_remote_prefill": True,
    "remote_engine_id": "e",
    "remote_request_id": "r",
    "remote_host": "localhost",
    "remote_port": 5600,
    "remote_block_ids": [[1]],
}
# Each of these would raise in the engine, or could.
MALFORMED = [
    "text",
    {"do_remote_prefill": True},
    {"do_remote_prefill": "yes"},
    {"do_remote_decode": True, "remote_block_ids": [[1]]},
    *({name: value for name, value in WHOLE.items() if name != left_out} for left_out in list(WHOLE)[1:]),
    *(
        WHOLE | change
        for change in (
            {"do_remote_decode": True},
            {"remote_block_ids": []},
            {"remote_block_ids": [1]},
            {"remote_block_ids": [[-1]]},
            {"remote_engine_id": ["e"]},
            {"remote_port": "5600"},
            {"remote_num_tokens": "many"},
            {"tp_size": 0},
            {"other": 2**70},
            {"_p_side_truncated": True},
            {"prompt_token_ids": [-1]},
        )
    ),
]
