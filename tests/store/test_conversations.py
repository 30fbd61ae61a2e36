import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.conversations import Conversation, ConversationDeletedResource, ConversationItemList

from tests.support.chat import user
from tests.support.client import wait_until
from tests.support.protocols import RESPONSES, fold_response, named_events
from tests.support.stores import (
    CONVERSATIONS,
    ENDLESS,
    SHORT,
    counted_bytes,
    fetch,
    prompts_of,
    refusal,
    stored,
    true_bytes,
)


def texts(server, conversation):
    page = fetch(server, f"{CONVERSATIONS}/{conversation}/items", order="asc", limit=100)
    ConversationItemList.model_validate(page, strict=True)
    return [item["content"][0]["text"] for item in page["data"]]


def test_every_route_through_the_sdk(server, other):
    before = true_bytes(server.location)
    here, there = server.openai.conversations, other.openai.conversations
    made = here.create(items=[user("One.")], metadata={"room": "hall"})
    Conversation.model_validate(made.to_dict(), strict=True)
    assert there.retrieve(made.id) == made
    assert there.update(made.id, metadata={"floor": "2\0"}).metadata == {"floor": "2\0"}
    assert here.update(made.id, metadata=None).metadata == {}

    added = there.items.create(made.id, items=[user("Two."), user("Three."), user("Two.")])
    ConversationItemList.model_validate(added.to_dict(), strict=True)
    assert here.items.retrieve(added.last_id, conversation_id=made.id) == added.data[2]
    assert [item.id for item in here.items.list(made.id, limit=3)][:3] == [item.id for item in added.data][
        ::-1
    ]
    assert here.items.delete(added.first_id, conversation_id=made.id).id == made.id
    assert [item.content[0].text for item in here.items.list(made.id, order="asc", limit=1)] == [
        "One.",
        "Three.",
        "Two.",
    ]
    with pytest.raises(openai.NotFoundError):
        here.items.retrieve(added.first_id, conversation_id=made.id)

    assert ConversationDeletedResource.model_validate(here.delete(made.id).to_dict(), strict=True).deleted
    with pytest.raises(openai.NotFoundError):
        there.retrieve(made.id)
    assert true_bytes(server.location) == counted_bytes(server.location) == before


@pytest.mark.parametrize("fields", [{}, {"store": False}, {"background": True}], ids=str)
def test_a_response_adds_its_input_and_output(server, fields):
    conversation = server.http.post(CONVERSATIONS).json()["id"]
    assert texts(server, conversation) == []
    events = named_events(server, RESPONSES, input=SHORT, conversation={"id": conversation}, **fields)
    response = fold_response(events)
    assert response["conversation"] == {"id": conversation}
    assert texts(server, conversation) == [SHORT, "Hm.", "Yes."]
    assert (
        fetch(server, f"{CONVERSATIONS}/{conversation}/items", order="asc")["data"][1:] == response["output"]
    )


def test_a_turn_that_is_cancelled_adds_nothing(server):
    conversation = server.post(CONVERSATIONS)["id"]
    with server.openai.responses.create(input=ENDLESS, conversation=conversation, stream=True) as stream:
        response_id = next(stream).response.id
    wait_until(lambda: stored(server, response_id)["status"] == "cancelled")
    assert texts(server, conversation) == []


def test_a_response_keeps_its_input_when_the_conversation_changes(server):
    conversation = server.post(CONVERSATIONS, items=[user("Alder."), user("Birch.")])["id"]
    path = f"{CONVERSATIONS}/{conversation}"
    response = server.post(RESPONSES, input=SHORT, conversation=conversation)
    read = fetch(server, f"{path}/items", order="asc")["data"][:3]
    server.http.delete(f"{path}/items/{read[0]['id']}")
    server.post(RESPONSES, input="Go.", conversation=conversation)
    assert "Alder." not in prompts_of(server, 1)[0] and "Birch." in prompts_of(server, 1)[0]
    server.http.delete(path)
    assert fetch(server, f"{RESPONSES}/{response['id']}/input_items", order="asc")["data"] == read


def test_an_item_can_be_added_by_reference_and_twice(server):
    answer = server.post(RESPONSES, input=SHORT)["output"][1]
    conversation = server.post(CONVERSATIONS, items=[{"type": "item_reference", "id": answer["id"]}])["id"]
    server.post(f"{CONVERSATIONS}/{conversation}/items", items=[answer])
    first, second = fetch(server, f"{CONVERSATIONS}/{conversation}/items", order="asc")["data"]
    assert first == answer != second and second | {"id": answer["id"]} == answer


def test_writers_on_two_replicas_lose_nothing_and_keep_their_items_together(replicas):
    conversation = replicas[0].post(CONVERSATIONS)["id"]

    def add(number):
        replicas[number % 2].post(f"{CONVERSATIONS}/{conversation}/items", items=[user(str(number))] * 2)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(16)))
    found = texts(replicas[0], conversation)
    assert found[::2] == found[1::2] and sorted(map(int, found[::2])) == list(range(16))


def test_a_conversation_has_a_longest_length(server, monkeypatch):
    monkeypatch.setattr("app.store.queries.conversations.MAX_ITEMS", 2)
    path = f"{CONVERSATIONS}/{server.post(CONVERSATIONS, items=[user('One.')])['id']}/items"
    server.post(path, items=[user("Two.")])
    assert refusal(server.http.post(path, json={"items": [user("Three.")]})) == (400, "items")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"items": [user("Hi.")] * 21}, "items"),
        ({"items": [{"content": "Hi."}]}, "items[0].role"),
        ({"items": [{"type": "function_call"}]}, "items[0].name"),
        (
            {"items": [{"type": "additional_tools", "tools": [{"type": "function"}]}]},
            "items[0].tools[0].name",
        ),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
        ({"metadata": {"note": "x" * 513}}, "metadata.note"),
    ],
)
def test_refusals_name_the_field(server, body, param):
    assert refusal(server.http.post(CONVERSATIONS, content=json.dumps(body))) == (400, param)
