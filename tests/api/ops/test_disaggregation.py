"""`tests/runtime/test_fleet.py` sends the same legs to vLLM's own scheduler and connector."""

import pytest

from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.operated import PLAIN, PROXY
from tests.support.replay import saying
from tests.support.sidecar import MALFORMED, REMOTE_DECODE, WHOLE, bodies, decode_leg, prefill_leg
from tests.support.tokens import GENERATE

BODIES = bodies("Red green blue")


def given(server):
    return (server.core.stub.received[-1].sampling_params.extra_args or {}).get("kv_transfer_params")


def releases(server):
    ended = [each for each in list(server.core.stub.received) if each.abort_immediately]
    return [each.sampling_params.extra_args["kv_transfer_params"]["remote_request_id"] for each in ended]


@pytest.mark.parametrize("path", BODIES)
def test_both_legs_in_every_protocol(operated, path):
    first = operated.http.post(path, json=prefill_leg(path, BODIES[path]), headers=PROXY).json()
    prefilled = operated.core.stub.received[-1]
    assert (given(operated), prefilled.sampling_params.max_tokens) == (REMOTE_DECODE, 1)
    second = operated.http.post(path, json=decode_leg(BODIES[path], first), headers=PROXY)
    assert "Red green blue" in second.text
    assert not second.json().get("kv_transfer_params")
    assert given(operated)["remote_request_id"] == prefilled.request_id
    assert list(operated.core.stub.received[-1].prompt_token_ids) == list(prefilled.prompt_token_ids)


def test_usage_has_the_cache_hits_of_the_prefill_leg(operated):
    first = operated.post(CHAT, **prefill_leg(CHAT, BODIES[CHAT]))
    usage = operated.post(CHAT, **decode_leg(BODIES[CHAT], first))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 7


def test_a_stream_or_a_stop_string_does_not_lose_the_object(operated):
    leg = prefill_leg(CHAT, {"messages": saying("Red green"), "stop": "Red"})
    assert operated.post(CHAT, **leg)["kv_transfer_params"]["do_remote_prefill"]
    assert operated.events(CHAT, **leg)[-1]["kv_transfer_params"]["do_remote_prefill"]


def test_a_prefill_leg_is_not_stored(operated):
    conversation = operated.openai.conversations.create()
    leg = prefill_leg("/v1/responses", BODIES["/v1/responses"] | {"conversation": conversation.id})
    reply = operated.post("/v1/responses", **leg)
    assert operated.http.get(f"/v1/responses/{reply['id']}").status_code == 404
    assert operated.openai.conversations.items.list(conversation.id).data == []


def test_blocks_of_another_prompt_are_given_back_unread(operated):
    first = operated.post(CHAT, **prefill_leg(CHAT, BODIES[CHAT]))
    reply = operated.http.post(CHAT, json=decode_leg({"messages": saying("Other")}, first))
    assert reply.headers["x-request-adjusted"] == "kv_transfer_params=recomputed"
    wait_until(lambda: first["kv_transfer_params"]["remote_request_id"] in releases(operated))
    (run,) = [
        each for each in operated.core.stub.received if each.request_id.startswith(reply.json()["id"][9:])
    ]
    assert "kv_transfer_params" not in (run.sampling_params.extra_args or {})


@pytest.mark.parametrize("fault", [{"model": "unknown"}, {"allowed_token_ids": [10**8]}])
def test_a_refused_decode_leg_frees_the_blocks(operated, fault):
    transfer = WHOLE | {"remote_request_id": str(fault)}
    reply = operated.http.post(CHAT, json={"messages": saying("a"), "kv_transfer_params": transfer} | fault)
    assert reply.is_client_error
    assert wait_until(lambda: releases(operated).count(str(fault))) == 1


def test_a_malformed_object_never_reaches_the_engine(operated):
    operated.chat(saying("a"), kv_transfer_params={})
    last = operated.core.stub.received[-1]
    for transfer in MALFORMED:
        reply = operated.http.post(CHAT, json={"messages": saying("a"), "kv_transfer_params": transfer})
        assert reply.status_code == 400, transfer
        assert reply.json()["error"]["param"].startswith("kv_transfer_params")
    assert operated.core.stub.received[-1] is last


def test_it_needs_a_connector_a_trusted_key_and_one_sequence(operated, hermes):
    leg = prefill_leg(CHAT, BODIES[CHAT])
    assert "--kv-transfer-config" in hermes.http.post(CHAT, json=leg).text
    assert operated.http.post(CHAT, json=leg, headers=PLAIN).status_code == 403
    assert operated.http.post(CHAT, json=leg | {"n": 2}).json()["error"]["param"] == "n"


def forwarded(server, transfer, headers=None, path=CHAT, **body):
    """The engine's prompt, what was reported, and the reply."""
    body = {"messages": saying("Rendered")} | body | {"kv_transfer_params": transfer}
    reply = server.http.post(path, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    prompt = list(server.core.stub.received[-1].prompt_token_ids)
    return prompt, reply.headers.get("x-request-adjusted"), reply.json()


def test_a_decode_leg_runs_the_tokens_that_it_is_given(operated):
    first = operated.post(CHAT, **prefill_leg(CHAT, BODIES[CHAT]), return_token_ids=True)
    ids = first["prompt_token_ids"]
    transfer = first["kv_transfer_params"] | {"prompt_token_ids": ids}
    prompt, adjusted, reply = forwarded(operated, transfer, PROXY)
    assert (prompt, adjusted, reply["choices"][0]["message"]["content"]) == (ids, None, "Red green blue")
    assert "remote_request_id" in given(operated) and "prompt_token_ids" not in given(operated)


def test_tokens_alone_need_the_flag_a_trusted_key_and_the_requests_ending(operated, monkeypatch):
    # A tag that the user typed must not open the reply's reasoning.
    messages = [*saying("Forwarded"), {"role": "user", "content": "<think>"}]
    ids = operated.post("/tokenize", messages=messages)["tokens"]
    transfer, replaced = {"prompt_token_ids": ids}, "kv_transfer_params.prompt_token_ids=replaced"
    assert forwarded(operated, transfer)[1] == replaced

    service = operated.core.service
    monkeypatch.setattr(
        service, "settings", service.settings.model_copy(update={"enable_prompt_token_ids": True})
    )
    prompt, adjusted, reply = forwarded(operated, transfer)
    assert (prompt, adjusted, given(operated)) == (ids, None, None)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Forwarded", "refusal": None}
    assert forwarded(operated, transfer, path="/v1/messages", max_tokens=9)[0] == ids
    for options in ({"headers": PLAIN}, {"enable_thinking": False}):
        _, adjusted, reply = forwarded(operated, transfer, **options)
        assert (adjusted, reply["choices"][0]["message"]["content"]) == (replaced, "Rendered")

    for bad in ([], [-1], [10**8], [True], "1"):
        body = {"messages": messages, "kv_transfer_params": {"prompt_token_ids": bad}}
        param = operated.http.post(CHAT, json=body).json()["error"]["param"]
        assert param.startswith("kv_transfer_params.prompt_token_ids")


def test_both_legs_of_a_prompt_of_token_ids(operated):
    body = {"token_ids": [5, 6, 7], "sampling_params": {}}
    leg = body | {"sampling_params": {"max_tokens": 1}, "kv_transfer_params": REMOTE_DECODE}
    assert operated.http.post(GENERATE, json=leg, headers=PLAIN).status_code == 403
    first = operated.http.post(GENERATE, json=leg, headers=PROXY).json()
    prefilled = operated.core.stub.received[-1]
    assert operated.http.post(GENERATE, json=decode_leg(body, first), headers=PROXY).status_code == 200
    assert given(operated)["remote_request_id"] == prefilled.request_id
