import asyncio

from app.engine.weight_state import WeightState


def test_calls_take_turns_within_a_front_end_and_among_them():
    state, events = WeightState(3), []

    async def call(front_end):
        async with state.turn(front_end):
            events.append("begins")
            await asyncio.sleep(0.001)
            events.append("ends")

    async def all_at_once():
        await asyncio.gather(*map(call, (0, 1, 0, 2, 1)))

    asyncio.run(all_at_once())
    assert events == ["begins", "ends"] * 5
