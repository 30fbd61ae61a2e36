"""The memory for rollouts, against a model of it that forgets nothing."""

import asyncio
import multiprocessing
import random
import tracemalloc

from app.rollouts.rollout_memory import RolloutMemory, RolloutsInMemory
from tests.support.agents import new_turn, query_for


def tokens_of(memory, new):
    recalled = memory.call("recall", query_for(new))
    return recalled and recalled.tokens


def test_a_turn_is_recalled_whole_or_not_at_all_and_the_bound_holds():
    rng, memory, turns = random.Random(0), RolloutMemory(60_000), []
    for _ in range(600):
        owner, parent = rng.choice(turns[-9:]) if turns and rng.random() < 0.7 else (rng.choice("abc"), None)
        new = new_turn(rng.randbytes(4 * rng.randint(1, 500)), parent)
        memory.call("remember", owner, new)
        turns.append((owner, new))
        assert memory.size <= 60_000
        _, earlier = rng.choice(turns)
        assert tokens_of(memory, earlier) in (None, earlier.tokens)
        assert tokens_of(memory, new) == new.tokens or len(new.tokens) > 15_000


def test_the_rollout_that_was_used_longest_ago_goes_first():
    memory, turns = RolloutMemory(35_000), [new_turn(bytes(10_000)) for _ in range(4)]
    for new in turns[:3]:
        memory.call("remember", "ada", new)
    assert tokens_of(memory, turns[0])
    memory.call("remember", "ada", turns[3])
    assert [bool(tokens_of(memory, new)) for new in turns] == [True, False, True, True]


def test_an_owner_takes_room_only_from_one_that_holds_more():
    memory, adas = RolloutMemory(50_000), [new_turn(bytes(10_000)) for _ in range(4)]
    for new in adas:
        memory.call("remember", "ada", new)
    for size in [10_000] * 9 + [40_000, 10**6]:
        memory.call("remember", "bob", new_turn(bytes(size)))
    assert [bool(tokens_of(memory, new)) for new in adas] == [False, False, True, True]


def test_a_rollout_takes_what_its_turns_add_and_no_more_than_is_counted():
    memory, new = RolloutMemory(2**30), None
    tracemalloc.start()
    for number in range(2000):
        new = new_turn(bytes(400), new if number % 20 else None)
        memory.call("remember", "ada", new)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert taken < memory.size < 2000 * 2000


def test_front_ends_share_it_through_their_pipes():
    memory, pipes, new = (
        RolloutMemory(2**24),
        [multiprocessing.Pipe() for _ in range(2)],
        new_turn(bytes(2**20)),
    )
    for served, _ in pipes:
        memory.serve(served)
    first, second = (RolloutsInMemory.through(pipe) for _, pipe in pipes)

    async def exchange():
        await first.remember_turn("ada", new)
        return await asyncio.gather(*(second.recall_turn(query_for(new)) for _ in range(8)))

    assert {recalled.tokens for recalled in asyncio.run(exchange())} == {new.tokens}
    for _, pipe in pipes:
        pipe.close()
