"""Each check passes on a correct server, fails on its own fault, and isn't misled by the model."""

import pytest

from app.check.suite import CHECK_NAMES, GENERATING, POOLING
from tests.check.toy_server import CHAT, ToyServer

EMBEDS = {"tasks": ["embed"]}

FAULTS = [
    ("stream", "streams lose text", "the content is"),
    ("stream", "streams part", "more than rounding"),
    ("stream", "streams break off", "without [DONE]"),
    ("stream", "streams end in errors", "ended in an error"),
    ("stream", "loses an entry", "entries for"),
    ("logprobs", "loses an entry", "The logprobs spell"),
    ("logprobs", "streams lose text", "The logprobs spell"),
    ("logprobs", "nan logits", "NaN"),
    ("logprobs", "not greedy", "was likelier"),
    ("logprobs", "few alternatives", "4 alternatives of 5"),
    ("stop", "ignores stops", "holds its stop string"),
    ("stop", "stops early", "should stop as"),
    ("n", "ignores n", "should have 3"),
    ("n", "one seed", "not sampled apart"),
    ("thinking-switch", "ignores a spelling", "Two spellings"),
    ("thinking-switch", "no reasoning parser", "came back as content"),
    ("thinking-budget", "ignores budgets", "budget of 12, the reasoning took 83"),
    ("thinking-budget", "closes late", "budget of 12, the reasoning took 42"),
    ("thinking-hidden", "shows hidden text", "in the message"),
    ("thinking-hidden", "shows hidden logprobs", "in the logprobs"),
    ("json", "ignores grammars", "it is not JSON"),
    ("json", "loose grammars", "99 is greater"),
    ("json-thinking", "ignores grammars", "it is not JSON"),
    ("forced-call", "ignores grammars", "the reply has text"),
    ("forced-call", "loose grammars", "miss their schema"),
    ("forced-call", "calls finish with stop", "finishes with 'stop'"),
    ("free-call", "no call parser", "came back as content"),
    ("free-call", "broken arguments", "no JSON object"),
    ("tool-result", "drops results", "doesn't reach the model"),
    ("images", "drops images", "adds no token"),
    ("images", "one image for all", "same tokens and logprobs"),
    ("completions", "nan logits", "NaN"),
    ("responses", "other prompts", "in chat"),
    ("messages", "other prompts", "in chat"),
    ("burst", "mixes requests", "the number of another"),
    ("disconnect", "ignores disconnects", "went on after its client had left"),
]
POOLING_FAULTS = [
    ("embeddings", "padding counts", "another alone"),
    ("embeddings", "one vector for all", "the same embedding"),
    ("embeddings", "nan vectors", "not a number"),
    ("classify", "padding counts", "another alone"),
    ("rerank", "unsorted", "not in the order"),
    ("rerank", "shifts scores", "different scores"),
    ("burst", "mixes requests", "another among 16"),
]


@pytest.fixture
def short_grace(monkeypatch):
    """For servers that will never count an abort."""
    monkeypatch.setattr("app.check.metrics_checks._GRACE_SECONDS", 0)


def statuses(report):
    return {name: each["status"] for name, each in report["checks"].items()}


def unpassed(report):
    return {name: status for name, status in statuses(report).items() if status != "pass"}


def test_all_pass_on_a_correct_server_and_nothing_is_stored_or_changed(run):
    with ToyServer() as server:
        report = run(server.url)
    assert report["ok"] and statuses(report) == dict.fromkeys([*GENERATING, "restarts"], "pass")
    generating = {CHAT, "/v1/completions", "/v1/responses", "/v1/messages"}
    assert {path for path, _ in server.received} == {"/v1/models", "/metrics", *generating}
    assert [body["store"] for body in server.sent_to("/v1/responses")] == [False]


def test_all_pass_on_a_correct_pooling_server(run):
    with ToyServer(**EMBEDS) as server:
        assert statuses(run(server.url)) == dict.fromkeys([*POOLING, "restarts"], "pass")


@pytest.mark.parametrize(
    ("name", "quirk", "reason", "card"),
    [*((*each, {}) for each in FAULTS), *((*each, EMBEDS) for each in POOLING_FAULTS)],
)
def test_a_fault_fails_its_check(run, short_grace, name, quirk, reason, card):
    with ToyServer(quirk, **card) as server:
        report = run(server.url, "--only", name)
    result = report["checks"][name]
    assert (report["ok"], result["status"]) == (False, "fail")
    assert reason in result["detail"] and result["curl"]


def test_every_check_has_a_fault_that_fails_it():
    assert {name for name, *_ in FAULTS + POOLING_FAULTS} | {"restarts"} == set(CHECK_NAMES)


def test_a_restart_fails_the_run_though_every_reply_is_right(run):
    with ToyServer("engine dies") as server:
        assert unpassed(run(server.url, "--only", "json", "restarts")) == {"restarts": "fail"}


def test_a_dead_engine_is_waited_for_and_then_reported(run):
    with ToyServer() as server:
        server.refuse(CHAT, 503, retry_after=0, code="engine_unavailable")
        assert unpassed(run(server.url, "--only", "json", "restarts")) == {"restarts": "fail"}


def test_poor_answers_are_shown_and_fail_nothing(run):
    with ToyServer("dull") as server:
        report = run(server.url)
    poor = ["json", "json-thinking", "free-call", "tool-result", "images", "burst"]
    assert report["ok"] and unpassed(report) == dict.fromkeys(poor, "poor")
    assert "I really could not say" in report["checks"]["free-call"]["detail"]


def test_a_model_that_always_reasons_has_only_its_switch_skipped(run):
    with ToyServer("always reasons", "names it reasoning") as server:
        report = run(server.url)
    assert report["ok"] and unpassed(report) == {"thinking-switch": "skip"}


@pytest.mark.parametrize(
    ("name", "quirks", "status", "reason"),
    [
        ("stream", ["near ties"], "pass", "up to a near tie"),
        ("stream", ["near ties", "one alternative"], "pass", "up to a near tie"),
        ("stop", ["near ties"], "pass", "ends just before"),
        ("logprobs", ["one alternative"], "pass", "spell the answer"),
        ("n", ["two sequences"], "pass", "2 choices, to which n was clamped"),
        ("n", ["one sequence"], "skip", "clamped to 1"),
        ("thinking-budget", ["closes late once"], "pass", "took 12"),
        ("thinking-budget", ["thinks little"], "skip", "by itself"),
        ("thinking-budget", ["never reasons"], "skip", "doesn't reason"),
        ("json", ["always reasons", "ignores budgets"], "skip", "ran out of tokens"),
        ("free-call", ["no call parser", "reports unparsed"], "skip", "No family"),
        ("disconnect", ["other traffic"], "pass", "was aborted"),
        ("disconnect", ["two replicas"], "pass", "was aborted"),
        ("restarts", ["two replicas"], "pass", "not restarted"),
    ],
)
def test_what_is_no_fault(run, name, quirks, status, reason):
    with ToyServer(*quirks) as server:
        result = run(server.url, "--only", name)["checks"][name]
    assert result["status"] == status and reason in result["detail"]


@pytest.mark.parametrize("crowd", ["other traffic", "two replicas"])
def test_an_abort_that_cant_be_seen_is_not_blamed(run, short_grace, crowd):
    with ToyServer(crowd, "ignores disconnects") as server:
        assert statuses(run(server.url, "--only", "disconnect")) == {"disconnect": "skip"}


def test_a_gateway_may_pass_on_only_some_routes(run):
    with ToyServer() as server:
        for path in ("/metrics", "/v1/messages"):
            server.refuse(path, 404, times=9)
        report = run(server.url, "--only", "json", "messages", "disconnect", "restarts")
    assert report["ok"] and unpassed(report) == dict.fromkeys(["messages", "disconnect", "restarts"], "skip")


def test_what_the_model_cant_do_is_skipped_with_the_reason(run):
    with ToyServer(input_modalities=["text"]) as server:
        server.refuse(CHAT, 400, message="The prompt is too long.", code="context_length_exceeded")
        server.refuse(CHAT, 400, message="This model has no chat template.")
        report = run(server.url, "--only", "stream", "thinking-budget", "images", "completions", "rerank")
    assert report["ok"]
    assert {name: each["detail"] for name, each in report["checks"].items() if each["status"] == "skip"} == {
        "stream": "The prompt is too long.",
        "thinking-budget": "The model has no chat template.",
        "images": "The model takes no images.",
        "rerank": "This is for another kind of model.",
    }


def test_a_poor_ranking_is_no_fault(run):
    with ToyServer("dull", tasks=["classify"]) as server:
        server.refuse("/v1/embeddings", 400, code="unsupported_route")
        report = run(server.url)
    assert report["ok"] and unpassed(report) == {"embeddings": "skip", "rerank": "poor"}


def test_a_run_that_asks_the_model_nothing_does_not_hold(run):
    with ToyServer(input_modalities=["text"]) as server:
        assert not run(server.url, "--only", "images", "restarts")["ok"]


def test_a_slow_server_gets_a_smaller_burst(run, monkeypatch):
    monkeypatch.setattr("app.check.text_checks._SLOW_SECONDS", 0)
    with ToyServer() as server:
        assert run(server.url, "--only", "burst")["checks"]["burst"]["detail"].startswith("4 streams")
