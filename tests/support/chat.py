"""Chat replies as a client holds them."""

from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PUT = {
    "type": "function",
    "function": {
        "name": "put",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}, "n": {"type": "integer"}},
        },
    },
}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def whole(server, messages, **fields):
    reply = server.chat(messages, **fields)
    ChatCompletion.model_validate(_in_openais_words(reply), strict=True)
    return _fold([reply])


def streamed(server, messages, **fields):
    chunks = server.events(CHAT, messages=messages, stream_options={"include_usage": True}, **fields)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(_in_openais_words(chunk), strict=True)
    return _fold(chunks)


def _in_openais_words(reply):
    """vLLM's finish reason for `repetition_detection` is not in OpenAI's schema."""
    known = {"repetition": {"finish_reason": "length"}}
    return reply | {"choices": [each | known.get(each["finish_reason"], {}) for each in reply["choices"]]}


def _fold(chunks):
    """The first choice, in a form that is the same for a stream and for a whole reply."""
    result = {"reasoning": "", "content": "", "calls": [], "logprobs": {}, "token_ids": []}
    for part in (part for chunk in chunks for part in chunk["choices"] if part["index"] == 0):
        message = part.get("delta") or part.get("message") or {}
        result["reasoning"] += message.get("reasoning_content", "")
        result["content"] += message.get("content") or ""
        result["token_ids"] += part["token_ids"] or []
        for call in message.get("tool_calls", []):
            if "id" in call:
                result["calls"].append([call["function"]["name"], ""])
            result["calls"][-1][1] += call["function"]["arguments"]
            if "outcome" in call:  # By the call's index. There is no such key if all are whole.
                result.setdefault("outcomes", {})[len(result["calls"]) - 1] = call["outcome"]
        for channel, entries in (part["logprobs"] or {}).items():
            if entries:
                result["logprobs"].setdefault(channel, []).extend(entries)
        if part["finish_reason"]:
            keys = ("finish_reason", "stop_reason", "content_fallback", "cumulative_logprob")
            result |= {key: part.get(key) for key in keys}
            marks = part.keys() & {"schema_error", "reasoning_loop", "forced_token_positions"}
            result |= {key: part[key] for key in marks}
    usage = chunks[-1]["usage"]
    return result | {"tokens": usage["completion_tokens"], **usage["completion_tokens_details"]}


def spelled(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
