"""Reads of the store count their memory, and large values are neither decoded nor held whole."""

import asyncio
import json
from contextlib import aclosing

import httpx
import pytest

from app import work
from app.api.replies.large_json import encode
from app.api.responses import listing
from app.errors import ApiError, unavailable
from app.store.queries import event_log
from app.store.records import ContextQuery, Cursor, Paging, ResponseInput, StoredContext, StoredItem
from tests.support.protocols import RESPONSES, comparable, fold_response, named_events, xml_call
from tests.support.replay import say
from tests.support.stores import (
    CONVERSATIONS,
    DIM,
    OWNER,
    SHORT,
    counted_bytes,
    in_event_loop,
    keep,
    open_store,
    refusal,
    response_object,
    resumed,
    stored,
    true_bytes,
    user_item,
)

LARGE = "x" * 300_000
PAGE = Paging(None, 20, "asc", 10**9)


class Memory:
    """Has room for `room` bytes."""

    def __init__(self, room):
        self.room, self.held = room, 0

    def add(self, size):
        if self.held + size > self.room:
            raise unavailable("No room.", "too_many_body_bytes")
        self.held += size

    def remove(self, size):
        self.held -= size


def as_request(room):
    work.CURRENT.set(request := work.Work("ada", Memory(room)))
    return request


@in_event_loop
async def test_every_read_reserves_what_it_loads_and_every_write_commits(location):
    store = open_store(location)
    async with store.running():
        request = as_request(0)
        conversation = (await store.create_conversation(OWNER, {}, [])).id
        assert request.is_committed
        (item,) = (await store.add_items(OWNER, conversation, [user_item(LARGE)])).items
        response_id = await keep(store, LARGE, instructions=LARGE, background=True)
        reads = [
            lambda: store.response(OWNER, response_id),
            lambda: store.settings_for_events(OWNER, response_id),
            lambda: store.input_items(OWNER, response_id, PAGE),
            lambda: store.items(OWNER, conversation, PAGE),
            lambda: store.item(OWNER, conversation, item.id),
            lambda: store.load_context(OWNER, ContextQuery(99, 10**9, conversation_id=conversation)),
            lambda: store.load_context(OWNER, ContextQuery(99, 10**9, references={"input[0]": item.id})),
            lambda: store.load_context(OWNER, ContextQuery(99, 10**9, previous_response_id=response_id)),
        ]
        for read in reads:
            request = as_request(10**9)
            await read()
            assert request.memory.held >= len(LARGE) and not request.is_committed
            as_request(len(LARGE) - 1)  # The chain now comes from the cache.
            with pytest.raises(ApiError, match="No room"):
                await read()


@pytest.mark.parametrize(("room", "rows"), [(10**9, 8), (0, 1)], ids=["with-memory", "without"])
@in_event_loop
async def test_a_follower_gets_any_log_in_small_pages(location, room, rows):
    texts = ["a", "é🙂" * 60_000, *(["b" * 900] * 90), "c" * 40_000, "d" * 40_000, *("e" * 600)]
    sent = [{"type": "a.b.c", "text": text, "sequence_number": at} for at, text in enumerate(texts)]
    store, response = open_store(location), response_object(background=True)
    async with store.running():
        recording = store.recording(OWNER, ResponseInput(StoredContext(), [], None))
        await recording.begin(response, [encode(sent[0])])
        await recording.finish(response | {"status": "completed"}, list(map(encode, sent[1:])))
        request = as_request(room)

        async def follow(after):
            text = b""
            async with aclosing(store.events(Cursor(response["id"], after))) as pages:
                async for page in pages:
                    assert len(page.text) <= rows * (event_log.ROW_TEXT_BYTES + 1)
                    text += page.text + (b"" if page.reached.part else b"\n")
            assert list(map(json.loads, text.splitlines())) == sent[after + 1 :]

        await asyncio.gather(*map(follow, (-1, 0, 1, 50, 92, 100)))
        assert request.memory.held == 0 and counted_bytes(location) == true_bytes(location)
        await store.delete_response(OWNER, response["id"])
    assert counted_bytes(location) == true_bytes(location) == 0


def test_long_events_and_settings_reach_a_follower_whole(server):
    fields = {"top_logprobs": 5, "tools": [DIM | {"note": "é\u2028" * 100_000}], "background": True}
    sent = named_events(server, RESPONSES, input=say("Hm.</think>" + "é\u2028 " * 150, step=50), **fields)
    response = fold_response(sent)
    assert len(encode(response["output"])) > 2 * event_log.ROW_TEXT_BYTES
    assert response == stored(server, response["id"]) and sent == resumed(server, response["id"])
    assert "\u2028" not in server.http.get(f"{RESPONSES}/{response['id']}?stream=true").text
    server.post(RESPONSES, input=SHORT, previous_response_id=response["id"])


def test_a_stream_that_loses_the_store_inside_an_event_is_broken_off(server, monkeypatch):
    def fail(*_):
        raise unavailable("It is away.", "store_unavailable")

    monkeypatch.setattr(event_log, "_read_parts", fail)
    with pytest.raises(httpx.RemoteProtocolError):
        named_events(
            server, RESPONSES, input=say("</think>" + "la " * 99, step=99), top_logprobs=20, background=True
        )


@pytest.mark.parametrize("background", [False, True])
def test_events_that_wait_for_the_end_are_the_same_events(server, monkeypatch, background):
    written = say(f"Hm.</think>Dim é\u2028 it.{xml_call('dim', level=4)}", step=3)
    fields = {"input": written, "tools": [DIM], "top_logprobs": 2, "background": background}
    at_once = named_events(server, RESPONSES, **fields)
    monkeypatch.setattr("app.api.responses.output_items._LONG_LOGPROBS_BYTES", 1)
    deferred = named_events(server, RESPONSES, **fields)
    assert [(each["type"], each["sequence_number"]) for each in deferred] == [
        (each["type"], number) for number, each in enumerate(at_once)
    ]
    assert comparable(fold_response(deferred)) == comparable(fold_response(at_once))


@pytest.mark.parametrize(
    "item",
    [
        {"role": "user", "content": 'a "LONG" \\ é🙂', "name": None},
        {"role": "assistant", "content": ["LONG", {"type": "text", "text": "more", "logprobs": None}]},
        {"type": "reasoning", "summary": "LONG", "content": [{"text": "more"}]},
        {"type": "function_call", "name": "dim", "arguments": {"path": 'C:\\"a"\n', "LONG": None}},
        {"type": "function_call", "name": "dim", "arguments": '{"LONG": 4}'},
        {"type": "function_call_output", "output": [{"type": "file", "LONG": 1}, 2]},
        {"type": "function_call_output", "output": [{"type": "text", "text": "LONG"}]},
        {
            "type": "function_call_output",
            "output": [{"type": "input_image", "image_url": "data:image/png;base64,LONG"}],
        },
        {"type": "web_search_call", "action": {"query": "LONG"}},
    ],
)
def test_a_long_item_is_listed_as_a_short_one(item, monkeypatch):
    stored_item = StoredItem("id", encode(item).replace(b"LONG", b"LONG" * 5000))
    long = encode(listing.listed(stored_item))
    monkeypatch.setattr(listing, "_LONG_BYTES", 10**9)
    assert long == encode(listing.listed(stored_item))


def test_a_prompt_is_made_without_decoding_logprobs():
    part = {"type": "output_text", "text": "Hi.", "logprobs": [{"token": "Hi"}]}
    item = StoredItem("id", encode({"type": "message", "content": ["Oh.", part]}))
    assert item.decoded == {"type": "message", "content": ["Oh.", part | {"logprobs": []}]}


def test_a_stored_history_may_be_no_heavier_than_a_body(server):
    item = {"type": "function_call_output", "call_id": "a", "output": [[]] * 150_000}
    conversation = server.post(CONVERSATIONS, items=[item])["id"]
    server.post(f"{CONVERSATIONS}/{conversation}/items", items=[item])
    reply = server.http.post(RESPONSES, json={"input": SHORT, "conversation": conversation})
    assert refusal(reply) == (413, "request_too_large") and "stored items" in reply.text


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"note": "x" * 2**16}},
        {"prompt_cache_key": "x" * 2**16},
        {"safety_identifier": "x" * 2**16},
        {"instructions": "x" * 2**23},
        {"tools": [DIM | {"padding": "x" * 2**23}]},
        {"text": {"format": {"type": "text", "description": "x" * 2**23}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_a_stream_repeats_has_a_limit(xml, fields):
    reply = xml.http.post(RESPONSES, json={"input": SHORT, "stream": True, **fields})
    assert refusal(reply) == (400, *fields)
