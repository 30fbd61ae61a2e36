"""What an `item_reference` finds, on a server whose clients share a key."""

import secrets

import pytest

from tests.support.chat import user
from tests.support.protocols import RESPONSES
from tests.support.replay import say
from tests.support.stores import CONVERSATIONS, SHORT, fetch, prompts_of, refusal

NOT_FOUND = (404, "input[0]")


def reference(item_id):
    return {"type": "item_reference", "id": item_id}


def resolved(server, item_id, **fields):
    """The prompt that a reference makes, or else its refusal."""
    body = {"input": [reference(item_id), user(SHORT)], "store": False, **fields}
    reply = server.http.post(RESPONSES, json=body)
    return prompts_of(server, 1)[0] if reply.status_code == 200 else refusal(reply)


def items_of(server, conversation):
    return fetch(server, f"{CONVERSATIONS}/{conversation}/items", order="asc")["data"]


@pytest.mark.parametrize("digits", [3, 16], ids=["short", "like-ours"])
def test_a_clients_id_is_found_only_in_its_own_chain_or_conversation(server, digits):
    item_id = f"msg_{secrets.token_hex(digits)}"
    server.post(RESPONSES, input=[user(f"FIRST {SHORT}", id=item_id)])
    server.post(CONVERSATIONS, items=[user("FIRST", id=item_id)])
    chain = server.post(RESPONSES, input=[user(f"SECOND {SHORT}", id=item_id)])["id"]
    conversation = server.post(CONVERSATIONS, items=[user("SECOND", id=item_id)])["id"]

    for own in ({"previous_response_id": chain}, {"conversation": conversation}):
        prompt = resolved(server, item_id, **own)
        assert prompt.count("SECOND") == 1 and "FIRST" not in prompt
    (added,) = server.post(f"{CONVERSATIONS}/{conversation}/items", items=[reference(item_id)])["data"]
    assert added["content"][0]["text"] == "SECOND"

    empty = server.post(CONVERSATIONS)["id"]
    assert resolved(server, item_id) == resolved(server, item_id, conversation=empty) == NOT_FOUND
    for path in (CONVERSATIONS, f"{CONVERSATIONS}/{empty}/items"):
        assert refusal(server.http.post(path, json={"items": [reference(item_id)]})) == (404, "items[0]")


def test_an_id_of_ours_cant_be_shadowed_or_taken_over(server):
    response = server.post(RESPONSES, input=say("Hm.</think>Genuine.", step=9))
    answer = response["output"][1]
    forged = answer | {"content": [{"type": "output_text", "text": "Forged."}]}
    server.post(RESPONSES, input=[forged, user(SHORT)])
    conversation = server.post(CONVERSATIONS, items=[forged])["id"]
    assert "Genuine." in resolved(server, answer["id"])
    server.openai.conversations.items.delete(answer["id"], conversation_id=conversation)
    assert "Genuine." in resolved(server, answer["id"])
    server.openai.responses.delete(response["id"])
    assert resolved(server, answer["id"]) == NOT_FOUND


def test_reasoning_that_is_named_by_id_cant_be_planted(server):
    named = {"type": "reasoning", "id": f"rs_{secrets.token_hex(16)}"}
    answer = {"role": "assistant", "content": "Yes."}
    server.post(RESPONSES, input=[user("Hi."), named | {"content": "Planted."}, answer, user(SHORT)])
    reply = server.http.post(RESPONSES, json={"input": [user("Hi."), named, answer, user(SHORT)]})
    assert reply.headers["x-request-adjusted"] == "history.reasoning=omitted"
    assert "Planted." not in prompts_of(server, 1)[0]


def test_an_id_that_we_gave_to_an_input_item_is_found_anywhere(server):
    response = server.post(RESPONSES, input=f"Alder. {SHORT}")
    assert "Alder." in resolved(
        server, fetch(server, f"{RESPONSES}/{response['id']}/input_items")["first_id"]
    )


def test_an_item_that_is_deleted_from_its_conversation_stays_deleted(server):
    conversation = server.post(CONVERSATIONS, items=[user("Alder.")])["id"]
    for _ in range(2):
        server.post(RESPONSES, input=SHORT, conversation=conversation)
    added, asked, _, answered, *_, last = (item["id"] for item in items_of(server, conversation))
    for item_id in (added, asked, answered):
        assert resolved(server, item_id) != NOT_FOUND
        server.openai.conversations.items.delete(item_id, conversation_id=conversation)
        assert resolved(server, item_id) == resolved(server, item_id, conversation=conversation) == NOT_FOUND
    server.openai.conversations.delete(conversation)
    assert resolved(server, last) == NOT_FOUND
