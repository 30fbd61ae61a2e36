"""Exact histories in the store: across replicas, within its limits, and gone with what was deleted."""

import pytest

from app.store.queries import retention
from app.store.quotas import StoreFull
from tests.support.agents import AGENTS, ChatAgent, ResponsesAgent, new_turn, query_for, take_turn
from tests.support.chat import PUT
from tests.support.protocols import RESPONSES, xml_call
from tests.support.stores import (
    OWNER,
    counted_bytes,
    in_event_loop,
    keep,
    open_store,
    sql,
    status_of,
    true_bytes,
)
from tests.support.wire import beside

ANSWER = "It is rendering.\n</think>\n\nRendering is done."
CALL = f"Hm.</think>{xml_call('put', n=2)}"


async def tokens_of(store, new):
    recalled = await store.recall_turn(query_for(new))
    return recalled and recalled.tokens


@pytest.mark.parametrize("kind", AGENTS)
def test_a_rollout_spans_replicas_and_outlives_them(server, other, xml, kind):
    agent, sequence = kind(server, [PUT]), []
    agent.say(f"Where to, {kind.__name__}?")
    for agent.server in (server, other, server):
        extended = take_turn(agent, CALL)
        assert extended[: len(sequence)] == sequence and agent.adjusted is None
        sequence = extended
        agent.answer(dict.fromkeys(agent.call_ids, "Done."))
    key = server.http.headers["authorization"].split()[1]
    with beside(server, key, store=server.location, api_key=[key]) as agent.server:
        assert agent.prompt()[: len(sequence)] == sequence
    with beside(
        xml, key, store=server.location, api_key=[key]
    ) as agent.server:  # Its template is set otherwise.
        assert agent.prompt() == agent.prompt(exact_history=False)


def test_a_previous_response_names_its_branch_and_takes_its_rollout_with_it(server, other):
    agents, sequences, ids = [ResponsesAgent(server, background=bool(at)) for at in (0, 1)], [], []
    for size, agent in enumerate(agents, start=1):
        agent.say("Which way?")
        sequences.append(take_turn(agent, ANSWER, size=size, stream=True))
        ids.append(agent.reply["id"])
    for sequence, previous in zip(sequences, ids, strict=True):
        later = ResponsesAgent(other, previous_response_id=previous)
        later.say("And then?")
        assert take_turn(later, ANSWER)[: len(sequence)] == sequence and later.adjusted is None
    turns = sql(server.location, "SELECT count(*) FROM prefrontal_turns")[0][0]
    assert server.http.delete(f"{RESPONSES}/{ids[0]}").status_code == 200
    assert sql(server.location, "SELECT count(*) FROM prefrontal_turns")[0][0] == turns - 2


def test_without_its_database_a_first_turn_is_answered_and_a_later_one_can_be_tried_again(xml):
    with beside(xml, store="postgresql://127.0.0.1:1/none", store_timeout=0.2) as server:
        agent = ChatAgent(server)
        agent.say("Is it down?")
        take_turn(agent, ANSWER)
        agent.say("And then?")
        assert server.http.post(agent.path, json=agent.body()).json()["error"]["code"] == "store_unavailable"


@in_event_loop
async def test_rollouts_make_room_for_anything_and_push_out_nothing_else(location):
    store = open_store(location, max_store_bytes=40_000)
    async with store.running():
        response_id, turns = await keep(store, "a" * 10_000), [new_turn(bytes(8000)) for _ in range(5)]
        for new in turns:
            await store.remember_turn(OWNER, new)
        assert [bool(await tokens_of(store, new)) for new in turns] == [False, False, True, True, True]
        await store.remember_turn(OWNER, child := new_turn(b"more", turns[2]))
        await store.remember_turn(OWNER, child)
        with pytest.raises(StoreFull):
            await store.remember_turn(OWNER, new_turn(bytes(32_000)))
        await keep(store, "b" * 15_000)
        assert [await tokens_of(store, new) for new in (*turns[3:], child)] == [None, None, child.tokens]
        assert await status_of(store, response_id) == "completed"
    assert counted_bytes(location) == true_bytes(location) <= 41_000


@in_event_loop
async def test_a_rollout_expires_and_a_turn_that_has_lost_its_parent_is_kept_whole(location):
    store = open_store(location)
    async with store.running():
        await store.remember_turn(OWNER, first := new_turn(b"once"))
        sql(location, "UPDATE prefrontal_rollouts SET written_at = 1")
        assert await tokens_of(store, first) is None
        await store._database.write(retention.remove_old)
        assert counted_bytes(location) == true_bytes(location) == 0
        await store.remember_turn(OWNER, second := new_turn(b"more", first))
        assert await tokens_of(store, second) == b"oncemore"
