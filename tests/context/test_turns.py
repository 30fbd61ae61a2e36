"""Wherever a history is cut, and however the search for that goes."""

import asyncio
import random

import pytest

from app.context.measured_history import first_where, marks
from app.context.turns import cut_before, cut_points
from app.prompt import HistoryCall, Message


def history_of(roles):
    """A letter for each message: system, user, answer, call, and the oldest open call's result."""
    messages, waiting = [], []
    for at, letter in enumerate(roles):
        if letter == "c":
            waiting.append(str(at))
            messages.append(Message("assistant", str(at), tool_calls=[HistoryCall("f", {}, str(at))]))
        elif letter == "r":
            messages.append(Message("tool", str(at), call_id=waiting.pop(0) if waiting else None))
        else:
            messages.append(Message({"s": "system", "u": "user", "a": "assistant"}[letter], str(at)))
    return messages


@pytest.mark.parametrize(
    ("roles", "kept"),
    [
        ("suauau", ["0345", "05"]),
        ("sucrcrcr", ["014567", "0167"]),
        # A question in several messages is one, and instructions stay wherever they are.
        ("uasuucr", ["23456"]),
        # A user's message after a result is part of the step, and the latest is kept with the question.
        ("ucrucrcr", ["034567", "0367"]),
        # The result of the first call comes only after the next question.
        ("ucuarau", ["256", "6"]),
        ("uuu", ["12", "2"]),
    ],
)
def test_what_each_cut_keeps(roles, kept):
    messages = history_of(roles)
    cuts = [cut_before(messages, point) for point in cut_points(messages)]
    assert ["".join(message.content for message in cut) for cut in cuts] == kept


def test_a_prefill_is_no_step_of_its_own():
    assert cut_points(history_of("ucrcra"), prefilled=True) == [3]


def test_of_repeated_instructions_the_last_is_kept():
    plan, act = Message("developer", "Only plan."), Message("developer", "Act.")
    question, answer = history_of("ua")
    messages = [plan, question, answer, act, question, answer, plan, question]
    assert cut_before(messages, 7) == [act, plan, question]


def test_no_cut_parts_a_call_from_its_result_or_loses_what_must_stay():
    generator = random.Random(0)
    for _ in range(1000):
        messages = history_of("u" + "".join(generator.choices("suaccrr", k=generator.randrange(14))))
        for point in cut_points(messages):
            kept = cut_before(messages, point)
            assert kept == [message for message in messages if message in kept]
            assert all(message in kept for message in messages if message.role == "system")
            assert [message for message in messages if message.role == "user"][-1] in kept
            assert next(message for message in kept if message.role != "system").role == "user"
            for result in (message for message in messages if message.call_id):
                assert (result in kept) == (messages[int(result.call_id)] in kept)


def test_marks_stay_where_they_are_as_a_history_grows():
    totals = [0, 30, 90, 100, 130, 420, 430, 510, 520]
    assert marks(totals, 100) == [0, 3, 5, 7, 8]
    assert marks(totals[:7], 100) == [0, 3, 5, 6]


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_the_search_finds_the_first_from_any_guess(count):
    async def search(first, guess):
        asked = []

        async def holds(index):
            asked.append(index)
            return index >= first

        assert await first_where(holds, count, guess) == min(first, count - 1)
        assert len(asked) <= (2 if guess == first else 3 * count.bit_length())

    async def search_all():
        for first in range(0, count + 1, 1 + count // 20):
            for guess in (0, first - 1, first, count // 2, count + 1):
                await search(first, guess)

    asyncio.run(search_all())
