"""Agents built on the SDKs finish the session of `long_session.py`, as the server trims or compacts it."""

import json
from functools import partial
from pathlib import Path

import pytest
from anthropic import beta_tool

from app.context.compaction import SUMMARY_REQUEST
from app.context.edits import CLEARED
from tests.conftest import local_server
from tests.support.protocols import xml_call
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import agents_sdk
from tests.system.clients.long_session import INSTRUCTIONS, PAGES, QUESTIONS, SERIALS, LongSession, serials_in

pytestmark = pytest.mark.slow

CONTEXT = 32768
THRESHOLD = 24_000
TRIGGER = {"type": "input_tokens", "value": THRESHOLD}
whole_and_streamed = pytest.mark.parametrize("delivery", ["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its template writes the reasoning of every turn, so only the server takes anything out of a prompt."""
    flags = [*XML_TEMPLATE, "--default-chat-template-kwargs", json.dumps({"preserve_thinking": True})]
    flags += ["--store", tmp_path_factory.mktemp("store") / "responses.db"]
    with local_server(*flags, max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def session(server, project):
    return LongSession(server, project, lambda name: xml_call("read_file", path=name), SUMMARY_REQUEST)


@pytest.mark.parametrize(
    ("memory", "delivery"),
    [
        ("client", "whole"),
        ("client", "streamed"),
        ("previous_response_id", "streamed"),
        ("conversation_id", "whole"),
    ],
)
def test_agents_sdk_with_truncation(server, session, installed, run, capsys, memory, delivery):
    conversation = server.openai.conversations.create().id
    run = partial(run, TRUNCATION="auto", CONVERSATION=conversation)
    answers = agents_sdk(server, installed, run, "responses", delivery, memory, ["read_file"], *QUESTIONS)
    session.check(answers, remembers=False)
    if memory == "conversation_id":
        items = server.openai.conversations.items.list(conversation, order="asc")
        results = [item.output for item in items if item.type == "function_call_output"]
        assert results == list(session.pages.values())
    session.report(capsys, floor=0.8)


@whole_and_streamed
@pytest.mark.parametrize("way", ["threshold", "endpoint", "edit"])
def test_pydantic_ai_with_compaction(server, session, installed, run, capsys, way, delivery):
    script = Path(__file__).with_name("scripts") / "with_pydantic_ai_compaction.py"
    command = [installed("pydantic-ai") / "python", script, server.url, server.model]
    answers = json.loads(run(*command, way, delivery, INSTRUCTIONS, *QUESTIONS))
    session.check(answers, remembers=True)
    session.report(capsys, floor=0.75)


def with_openai_sdk(server, project, delivery, *, stored=False, **fields):
    """The answers, and the whole history."""
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tools = [{"type": "function", "name": "read_file", "parameters": parameters, "strict": False}]
    fields |= {"model": server.model, "instructions": INSTRUCTIONS, "tools": tools, "store": stored}
    history, answers = [], []
    for question in QUESTIONS:
        new = [{"role": "user", "content": question}]
        while new:
            history += new
            if delivery == "whole":
                response = server.openai.responses.create(input=new if stored else history, **fields)
            else:
                with server.openai.responses.stream(input=new if stored else history, **fields) as stream:
                    response = stream.get_final_response()
            if stored:
                fields["previous_response_id"] = response.id
            history += [item.to_dict() for item in response.output]
            new = [_result(project, item) for item in response.output if item.type == "function_call"]
        answers.append(response.output_text)
    return answers, history


def _result(project, call):
    page = (project / json.loads(call.arguments)["path"]).read_text()
    return {"type": "function_call_output", "call_id": call.call_id, "output": page}


@whole_and_streamed
@pytest.mark.parametrize("memory", ["client", "stored"])
def test_openai_sdk_with_a_threshold(server, session, project, capsys, memory, delivery):
    compaction = [{"type": "compaction", "compact_threshold": THRESHOLD}]
    answers, history = with_openai_sdk(
        server, project, delivery, stored=memory == "stored", context_management=compaction
    )
    session.check(answers, remembers=True)
    assert sum(item.get("type") == "compaction" for item in history) == len(session.summaries)
    assert max(step.tokens for step in session.steps) <= THRESHOLD
    session.report(capsys, floor=0.8)


def test_openai_sdk_compacts_three_contexts_at_once(server, session, project):
    answers, history = with_openai_sdk(server, project, "whole", truncation="auto")
    assert 1 not in serials_in(answers[-1])
    compacted = server.openai.responses.compact(model=server.model, input=history, instructions=INSTRUCTIONS)
    assert len(session.summaries) > 3
    assert compacted.usage.input_tokens == sum(part.tokens for part in session.summaries)
    history = [*(item.to_dict() for item in compacted.output), {"role": "user", "content": QUESTIONS[-1]}]
    response = server.openai.responses.create(model=server.model, input=history, store=False)
    assert serials_in(response.output_text) == SERIALS


def with_tool_runner(server, project, delivery, *, on_demand=False, **fields):
    """The answers, and every reply. `on_demand`: it asks for a compaction when it sees a long prompt."""

    @beta_tool
    def read_file(path: str) -> str:
        """Read a text file."""
        return (project / path).read_text()

    fields |= {"model": server.model, "system": INSTRUCTIONS, "tools": [read_file], "max_tokens": 4096}
    fields |= {"thinking": {"type": "adaptive"}, "stream": delivery == "streamed", "max_iterations": 100}
    history, answers, replies = [], [], []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        runner = server.anthropic.beta.messages.tool_runner(messages=list(history), **fields)
        for each in runner:
            reply = each.get_final_message() if delivery == "streamed" else each
            replies.append(reply)
            if on_demand and reply.stop_reason == "compaction":
                history.clear()
            elif on_demand and prompt_tokens(reply.usage) > THRESHOLD:
                runner.compact_before_next_turn()
            history.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason == "tool_use":
                history.append(runner.generate_tool_call_response())
            elif reply.stop_reason == "end_turn":
                answers.append(reply.content[-1].text)
    return answers, replies


def prompt_tokens(usage):
    return (
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    )


@whole_and_streamed
def test_tool_runner_with_edits(server, session, project, capsys, delivery):
    edits = [
        {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
        {"type": "clear_tool_uses_20250919", "trigger": TRIGGER, "keep": {"type": "tool_uses", "value": 3}},
    ]
    answers, replies = with_tool_runner(
        server,
        project,
        delivery,
        betas=["context-management-2025-06-27"],
        context_management={"edits": edits},
    )
    session.check(answers, remembers=False, placeholder=CLEARED)
    read, turn_start = 0, 0
    for at, (step, reply) in enumerate(zip(session.steps, replies, strict=True)):
        assert prompt_tokens(reply.usage) == step.tokens <= THRESHOLD
        assert all(session.pages[page] in step.prompt for page in PAGES[:read][-3:])
        applied = {edit.type: edit for edit in reply.context_management.applied_edits}
        uses = applied.get("clear_tool_uses_20250919")
        assert step.prompt.count(CLEARED) == (uses.cleared_tool_uses if uses else 0)
        thoughts = step.prompt.count("Thinking before page")
        assert thoughts >= at - turn_start
        assert (thoughts < at) == ("clear_thinking_20251015" in applied)
        read += len(step.pages)
        turn_start = turn_start if step.pages else at + 1
    assert len(applied) == 2
    assert all(edit.cleared_input_tokens > 0 for edit in applied.values())
    session.report(capsys, floor=0.75)


@whole_and_streamed
@pytest.mark.parametrize("pauses", [False, True], ids=["goes-on", "pauses"])
def test_tool_runner_with_the_compact_edit(server, session, project, capsys, pauses, delivery):
    edits = [{"type": "compact_20260112", "trigger": TRIGGER, "pause_after_compaction": pauses}]
    answers, replies = with_tool_runner(
        server, project, delivery, betas=["compact-2026-01-12"], context_management={"edits": edits}
    )
    session.check(answers, remembers=True)
    compacted = [reply for reply in replies if reply.content[0].type == "compaction"]
    for reply, written in zip(compacted, session.summaries, strict=True):
        assert written.summary in reply.content[0].content
        assert (reply.stop_reason == "compaction") == pauses
        iteration = reply.usage.iterations[0]
        assert (iteration.type, prompt_tokens(iteration)) == ("compaction", written.tokens)
    assert max(step.tokens for step in session.steps) <= THRESHOLD
    session.report(capsys, floor=0.8)


@whole_and_streamed
def test_tool_runner_compacts_on_demand(server, session, project, capsys, delivery):
    answers, replies = with_tool_runner(
        server, project, delivery, on_demand=True, betas=["compact-2026-09-04"]
    )
    session.check(answers, remembers=True)
    assert sum(reply.stop_reason == "compaction" for reply in replies) == len(session.summaries)
    session.report(capsys, floor=0.8)
