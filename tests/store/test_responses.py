"""Storing, chaining, listing and deleting responses."""

import json
from itertools import pairwise

import openai
import pytest
from openai.types.responses import Response, ResponseItemList

from tests.support.client import KEYS, wait_until
from tests.support.protocols import RESPONSES, fold_response, named_events, xml_call
from tests.support.replay import say
from tests.support.stores import (
    CONVERSATIONS,
    DIM,
    ENDLESS,
    SHORT,
    counted_bytes,
    fetch,
    prompts_of,
    refusal,
    sql,
    stored,
    true_bytes,
)

WRITTEN = [
    f"Too bright.\n</think>\n\n{xml_call('dim', level=4)}",
    "Done.\n</think>\n\nDimmed.",
    "No.\n</think>\n\nOk.",
]


def test_what_was_answered_is_retrieved_from_any_replica(server, other):
    fields = {
        "input": say(WRITTEN[0], step=5),
        "instructions": "Mind the lamps. " * 99,
        "tools": [DIM],
        "metadata": {"room": "hall"},
        "top_logprobs": 2,
    }
    reply = server.http.post(RESPONSES, json=fields | {"store": True})
    assert "x-request-adjusted" not in reply.headers
    for response in (reply.json(), fold_response(named_events(server, RESPONSES, **fields))):
        assert response["store"] is True
        assert stored(other, response["id"]) == response
        Response.model_validate(response, strict=True)


def test_store_false_stores_nothing(server):
    before = true_bytes(server.location)
    response = server.post(RESPONSES, input=SHORT, store=False)
    assert response["store"] is False
    assert server.http.get(f"{RESPONSES}/{response['id']}").status_code == 404
    assert true_bytes(server.location) == before


@pytest.mark.parametrize("reasoning", [{}, {"exclude": True}], ids=["shown", "hidden"])
def test_every_way_to_continue_makes_the_prompts_of_a_resent_history(server, reasoning):
    def prompts(ask):
        server.core.stub.queued.extend(say(text, step=9) for text in WRITTEN)
        fields = {"tools": [DIM], "instructions": "Mind the lamps.", "reasoning": reasoning}
        history, response = [], None
        for turn in ("Darker.", None, "More?"):
            new = {"role": "user", "content": turn}
            if turn is None:
                new = {
                    "type": "function_call_output",
                    "call_id": history[-1]["call_id"],
                    "output": {"lux": 4},
                }
            response = server.post(RESPONSES, **fields, **ask(history, response, new))
            history += [new, *response["output"]]
        return prompts_of(server, 3)

    def by_reference(item):
        return {"type": "item_reference", "id": item["id"]} if "id" in item else item

    resent = prompts(lambda history, _, new: {"input": [*history, new], "store": False})
    for (before, after), written in zip(pairwise(resent), WRITTEN, strict=False):
        assert after.startswith(before + written)
    assert (
        prompts(lambda _, last, new: {"input": [new], "previous_response_id": last and last["id"]}) == resent
    )
    assert prompts(lambda history, _, new: {"input": [*map(by_reference, history), new]}) == resent
    conversation = server.post(CONVERSATIONS)["id"]
    assert prompts(lambda _, __, new: {"input": [new], "conversation": conversation}) == resent


def test_a_chain_inherits_items_but_not_instructions_and_can_branch(server, other):
    root = server.post(RESPONSES, input=f"Root. {SHORT}", instructions="Be terse.")
    left = other.post(RESPONSES, input="Left.", previous_response_id=root["id"])
    other.post(RESPONSES, input="Right.", previous_response_id=root["id"], store=False)
    other.post(RESPONSES, previous_response_id=left["id"])
    assert left["previous_response_id"] == root["id"]
    words = ("Be terse.", "Root.", "Left.", "Right.")
    found = [[word for word in words if word in prompt] for prompt in prompts_of(other, 3)]
    assert found == [["Root.", "Left."], ["Root.", "Right."], ["Root.", "Left."]]


def test_a_chain_outlives_its_ancestors_and_takes_their_items_with_it(server):
    before = true_bytes(server.location)
    ids = [None]
    for word in ("Alder.", "Birch.", "Cedar."):
        fields = {"previous_response_id": ids[-1], "instructions": "Name trees. " * 99}
        ids.append(server.post(RESPONSES, input=word + SHORT, **fields)["id"])
    assert server.http.delete(f"{RESPONSES}/{ids[1]}").json()["deleted"] is True
    server.openai.responses.delete(ids[2])
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.delete(ids[2])
    gone = server.http.post(RESPONSES, json={"input": "Go.", "previous_response_id": ids[2]})
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "previous_response_not_found")

    server.post(RESPONSES, input="Go.", previous_response_id=ids[3], store=False)
    assert all(word in prompts_of(server, 1)[0] for word in ("Alder.", "Birch.", "Cedar."))
    server.openai.responses.delete(ids[3])
    assert true_bytes(server.location) == counted_bytes(server.location) == before


def test_input_items_are_listed_in_the_sdks_shapes_and_pages(server):
    items = [
        {"role": "developer", "content": ["Use metric.", {"type": "text", "text": "Always."}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]},
        {"type": "reasoning", "id": "rs_mine", "summary": "Hm."},
        {"role": "assistant", "id": "rs_mine", "content": "On it.", "phase": "commentary"},
        {"type": "function_call", "id": "a\0b", "call_id": "a", "name": "dim", "arguments": {"level": 3}},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": {"ok": True}, "status": None},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "text", "text": "ok"}]},
    ]
    first = server.post(RESPONSES, input=[*items, {"role": "user", "content": SHORT}])
    second = server.post(RESPONSES, input="Again.", previous_response_id=first["id"])
    page = fetch(server, f"{RESPONSES}/{second['id']}/input_items")
    ResponseItemList.model_validate(page, strict=True)
    listed = page["data"][::-1]
    ids = [item["id"] for item in listed]
    assert (len(set(ids)), page["first_id"], page["last_id"], page["has_more"]) == (
        12,
        ids[-1],
        ids[0],
        False,
    )
    assert (listed[2]["id"], listed[3]["phase"], listed[9:11]) == ("rs_mine", "commentary", first["output"])
    assert listed[11]["content"] == [{"type": "input_text", "text": "Again."}]
    for order, expected in (("asc", ids), ("desc", ids[::-1])):
        pages = server.openai.responses.input_items.list(second["id"], limit=5, order=order)
        assert [item.id for item in pages] == expected
    assert [item.id for item in server.openai.responses.input_items.list(first["id"], order="asc")] == ids[:9]


def test_any_text_is_stored(server):
    text = "nul \0, half \ud83d, line \u2028, quote ', 100%, 🙂"
    body = {
        "input": say("a\0b</think>c\0\u2028d") + text,
        "instructions": text * 50,
        "metadata": {text: text},
    }
    for background in (False, True):
        reply = server.http.post(RESPONSES, content=json.dumps(body | {"background": background}))
        response_id = reply.json()["id"]
        wait_until(lambda id=response_id: stored(server, id)["status"] == "completed")
        response, kept = stored(server, response_id), text.replace("\ud83d", "\ufffd")
        assert (response["metadata"], response["instructions"]) == ({kept: kept}, kept * 50)
        assert response["output"][1]["content"][0]["text"] == "c\0\u2028d"
        (item,) = fetch(server, f"{RESPONSES}/{response_id}/input_items")["data"]
        assert item["content"][0]["text"].endswith(kept)


def test_another_key_finds_nothing(server):
    conversation = server.post(CONVERSATIONS, items=[{"role": "user", "content": "Hi."}])["id"]
    (item,) = fetch(server, f"{CONVERSATIONS}/{conversation}/items")["data"]
    response = fold_response(named_events(server, RESPONSES, input=SHORT, background=True))
    one, talk = f"{RESPONSES}/{response['id']}", f"{CONVERSATIONS}/{conversation}"
    for method, path, body in [
        *(("GET", one + rest, None) for rest in ("", "?stream=true", "/input_items")),
        *(("GET", talk + rest, None) for rest in ("", "/items", f"/items/{item['id']}")),
        *(("DELETE", path, None) for path in (one, talk, f"{talk}/items/{item['id']}")),
        ("POST", f"{one}/cancel", None),
        ("POST", talk, {"metadata": {}}),
        ("POST", f"{talk}/items", {"items": []}),
        ("POST", CONVERSATIONS, {"items": [{"id": item["id"]}]}),
        ("POST", RESPONSES, {"input": "Go.", "previous_response_id": response["id"]}),
        ("POST", RESPONSES, {"input": "Go.", "conversation": conversation}),
        ("POST", RESPONSES, {"input": [{"id": response["output"][1]["id"]}]}),
    ]:
        reply = server.http.request(
            method, path, json=body, headers={"authorization": f"Bearer {KEYS['unnamed']}"}
        )
        assert reply.status_code == 404, (method, path, body)
    assert stored(server, response["id"]) == response
    assert KEYS["ada"] not in str(sql(server.location, "SELECT * FROM prefrontal_responses"))


def test_a_stream_that_its_client_leaves_is_cancelled(server):
    with server.openai.responses.create(input=ENDLESS, stream=True) as stream:
        response_id = next(stream).response.id
        assert stored(server, response_id)["status"] == "in_progress"
        early = server.http.post(RESPONSES, json={"input": "Go.", "previous_response_id": response_id})
        assert refusal(early) == (400, "previous_response_id")
    wait_until(lambda: stored(server, response_id)["status"] == "cancelled")
    (item,) = stored(server, response_id)["output"]
    assert item["status"] == "incomplete" and item["content"][0]["text"].startswith("la")
    wait_until(server.is_idle)


def test_a_request_whose_id_nobody_saw_leaves_nothing(server):
    before = true_bytes(server.location)
    with server.open_stream(RESPONSES, input=ENDLESS, stream=False):
        wait_until(lambda: true_bytes(server.location) > before)
    wait_until(lambda: true_bytes(server.location) == before)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"previous_response_id": "resp_1", "conversation": "conv_1"}, (400, "previous_response_id")),
        ({"previous_response_id": "resp_\0"}, (404, "previous_response_id")),
        ({"previous_response_id": 7}, (400, "previous_response_id")),
        ({"conversation": {"id": "conv_\0"}}, (404, "conversation")),
        ({"conversation": {"id": ""}}, (400, "conversation.id")),
        ({"background": True, "store": False}, (400, "store")),
        ({"input": [{"role": "user", "content": "Go."}, {"id": "msg_\0"}]}, (404, "input[1]")),
        ({"input": [{"type": "item_reference"}]}, (400, "input[0].id")),
    ],
)
def test_refusals_name_the_field(server, fields, expected):
    assert refusal(server.http.post(RESPONSES, json={"input": "Go."} | fields)) == expected


def test_refusals_of_the_routes(server):
    one = f"{RESPONSES}/{server.post(RESPONSES, input=SHORT)['id']}"
    for rest, expected in {
        "?stream=true": (400, "stream"),
        "?stream=true&starting_after=soon": (400, "starting_after"),
        "%00": (404, "not_found"),
        "/input_items?limit=101": (400, "limit"),
        "/input_items?order=up": (400, "order"),
        "/input_items?after=%00": (404, "after"),
    }.items():
        assert refusal(server.http.get(one + rest)) == expected
    assert server.http.post(f"{one}/cancel").status_code == 400
    assert server.http.get(one, params={"include[]": "x"}).headers["x-request-adjusted"] == "include=null"


def test_references_cant_pass_the_limit_on_a_body(server):
    large = {"role": "user", "content": "x" * 2**16}
    conversation = server.post(CONVERSATIONS, items=[large])["id"]
    reference = {"id": fetch(server, f"{CONVERSATIONS}/{conversation}/items")["first_id"]}
    assert refusal(server.http.post(RESPONSES, json={"input": [reference] * 600})) == (413, "input")
