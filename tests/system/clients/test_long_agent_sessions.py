"""Claude Code and Codex finish the session of `long_session.py`."""

import re
from functools import partial

import pytest

from app.context.compaction import SUMMARY_REQUEST
from tests.conftest import local_server
from tests.support.protocols import xml_call
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import claude_code, codex
from tests.system.clients.long_session import ASIDE, GOALS, QUESTIONS, SERIALS, LongSession, serials_in

pytestmark = pytest.mark.slow

# By these words the scripted model knows each agent's own request for a summary.
CLAUDE_CODE_ASKS = "Respond with TEXT ONLY"
CODEX_ASKS = "CONTEXT CHECKPOINT COMPACTION"


@pytest.fixture
def server(context):
    with local_server(*XML_TEMPLATE, max_model_len=context) as server:
        server.request_log.clear()
        yield server


def refusals(server):
    return sum(line.get("error") == "context_length_exceeded" for line in server.request_log)


def finish_with_claude_code(server, installed, project, run, **variables):
    def call(name):
        return xml_call("Read", file_path=project / name)

    session = LongSession(server, project, call, CLAUDE_CODE_ASKS, "<summary>{}</summary>")
    ask = claude_code(server, installed, run, **variables)
    first, *later = QUESTIONS
    answers = [ask(first), *(ask("--continue", question) for question in later)]
    session.check(answers, remembers=True, instructions="Claude")
    return session


@pytest.mark.parametrize("context", [32768, 65536])
def test_claude_code_as_connect_sets_it_up(server, installed, project, run, capsys):
    session = finish_with_claude_code(server, installed, project, run)
    session.report(capsys, floor=0.7)


@pytest.mark.parametrize("context", [32768])
def test_claude_code_compacts_at_our_refusal_alone(server, installed, project, run, capsys):
    untold = {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": ""}
    session = finish_with_claude_code(server, installed, project, run, **untold)
    assert refusals(server) >= 3
    session.report(capsys, floor=0.7)


def cat(name):
    return xml_call("exec_command", cmd=f"cat {name}")


def forget(home, *settings):
    """Take these out of what `prefrontal connect` printed for Codex."""
    profile = home / ".codex/prefrontal.config.toml"
    for setting in settings:
        text, count = re.subn(f"(?m)^.*{setting} = .*$", "", profile.read_text())
        assert count == 1
        profile.write_text(text)


@pytest.mark.parametrize("context", [32768])
@pytest.mark.parametrize("compacts", ["remotely", "itself"])
def test_codex_as_connect_sets_it_up(server, installed, home, project, run, capsys, compacts):
    session = LongSession(server, project, cat, SUMMARY_REQUEST if compacts == "remotely" else CODEX_ASKS)
    ask = codex(server, installed, run, home)
    if compacts == "itself":
        forget(home, "remote_compaction")
    first, *later = QUESTIONS
    answers = [ask(first), *(ask("resume", "--last", question) for question in later)]
    session.check(answers, remembers=True, instructions="coding agent")
    assert not refusals(server)
    session.report(capsys, floor=0.7)


# This context ends with two pages that are read at once, so the history is well past it.
@pytest.mark.parametrize("context", [37888])
@pytest.mark.parametrize("compacts", ["remotely", "itself"])
def test_codex_goes_on_from_a_history_that_is_already_too_long(
    server, context, installed, home, project, run, capsys, compacts
):
    """Codex compacts only by its own count, whatever the server says. Not told the context, it runs out."""
    session = LongSession(server, project, cat, SUMMARY_REQUEST if compacts == "remotely" else CODEX_ASKS)
    ask = codex(server, installed, partial(run, statuses=(0, 1)), home)
    forget(home, "model_catalog_url", *["remote_compaction"] * (compacts == "itself"))
    first, second, *_ = QUESTIONS
    answers = [ask(first)]
    assert "ran out of room in the model's context window" in ask("--json", "resume", "--last", second)
    assert not session.summaries

    def resume(question, limit=context * 3 // 4):
        return ask("--config", f"model_auto_compact_token_limit={limit}", "resume", "--last", question)

    # An overflow also resets its count. This does what a user's /compact does.
    resume(ASIDE, limit=1)
    parts = len(session.summaries)
    answers += map(resume, QUESTIONS[1:])
    if compacts == "remotely":
        # The server summarizes it in parts.
        assert (parts, refusals(server)) == (2, 1)
        session.check(answers, remembers=True, instructions="coding agent")
    else:
        # At each refusal of its request for a summary, Codex drops the oldest item and asks again.
        assert refusals(server) > 1
        for goal, answer in zip(GOALS, answers, strict=True):
            assert serials_in(answer)[goal] == SERIALS[goal]
        session.check_prompts(instructions="coding agent")
    session.report(capsys, floor=0.7)
