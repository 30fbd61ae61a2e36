"""Replies of `/inference/v1/generate` as a client holds them."""

from app.api.http.reply_schemas import GeneratedTokens

GENERATE = "/inference/v1/generate"
_ABOUT_PROMPT = ("prompt_token_ids", "prompt_logprobs", "mm_hashes", "mm_placeholders")


def ids_of(server, text):
    return server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]


def generated(server, token_ids, sampling, **fields):
    """The whole reply, once the stream has been found to say the same."""
    body = {"token_ids": token_ids, "sampling_params": sampling, **fields}
    whole = server.post(GENERATE, **body)
    GeneratedTokens.model_validate(whole, strict=True, extra="forbid")
    first, *others, last = server.events(GENERATE, **body, stream_options={"include_usage": True})
    assert [first.get(key) for key in _ABOUT_PROMPT] == [whole[key] for key in _ABOUT_PROMPT]
    assert not any(key in chunk for chunk in others for key in _ABOUT_PROMPT)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    parts = [part for chunk in (first, *others) for part in chunk["choices"]]
    for choice in whole["choices"]:
        assert _joined([part for part in parts if part["index"] == choice["index"]]) == choice
    return whole


def _joined(parts):
    assert [part["finish_reason"] for part in parts[:-1]] == [None] * (len(parts) - 1)
    choice = parts[-1] | {"token_ids": [token for part in parts for token in part["token_ids"]]}
    if choice["sampling_mask"]:
        choice["sampling_mask"] = [mask for part in parts for mask in part["sampling_mask"]]
    if "text" in choice:
        choice["text"] = "".join(part["text"] for part in parts)
    if choice["logprobs"]:
        for part in parts:
            assert [entry["token_id"] for entry in part["logprobs"]["content"]] == part["token_ids"]
        choice["logprobs"] = {"content": [entry for part in parts for entry in part["logprobs"]["content"]]}
    return choice
