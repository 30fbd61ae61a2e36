"""Replies that outlive the engine, under the real supervisor and over stub engines."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.replies.test_failures import BODIES
from tests.support.chat import CHAT, PUT, streamed, whole
from tests.support.client import wait_until
from tests.support.load import run_streams
from tests.support.protocols import MESSAGES, RESPONSES, comparable, fold_message, fold_response, named_events
from tests.support.replay import say, saying
from tests.support.supervised_server import SupervisedServer
from tests.support.tokens import generated, ids_of

CALL = '<tool_call>\n{"name": "put", "arguments": {"path": "señor 🦜", "n": 12}}\n</tool_call>'
WRITTEN = f"<think>\nThe tide 🦜 turns.\n</think>\n\nIt is high. END or not.\n{CALL}"
ENDLESS = saying(" on", repeat=20_000)


@pytest.fixture(scope="class")
def server():
    with SupervisedServer("--max-engine-restarts", 10_000, "--sse-keep-alive-interval", 0.05) as server:
        yield server


def broken(server, steps, request):
    """The result of a request whose engines are killed after these numbers of steps."""
    restarts = server.restarts
    server.kill_after(*steps)
    result = request()
    assert server.restarts == restarts + len(steps)
    return result


def pause(server):
    """Kill the engine, and keep the next one loading."""
    server.may_load.clear()
    server.kill_after(0)
    wait_until(lambda: not server.is_ready())


class TestExactness:
    def test_chat_broken_at_every_token(self, server):
        def request():
            return streamed(server, saying(WRITTEN), tools=[PUT], logprobs=True, top_logprobs=2, stop="END!")

        unbroken = request()
        assert unbroken["calls"] and unbroken["reasoning"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("app.engine.launch.blame._NEAR_TOKENS", -1)  # Trials would only take time.
            assert broken(server, [1] * (unbroken["tokens"] - 1), request) == unbroken

    @pytest.mark.parametrize("fields", [{"stop": "high. END"}, {"max_tokens": 16, "thinking": False}])
    def test_it_ends_where_it_would_have(self, server, fields):
        def request():
            return whole(server, saying(WRITTEN), **fields)

        unbroken = request()
        assert broken(server, [unbroken["tokens"] - 2, 1], request) == unbroken

    def test_token_ids(self, server):
        def request():
            return generated(server, prompt, {"logprobs": 1}, output_mode="text")["choices"]

        prompt = ids_of(server, say(WRITTEN))
        assert broken(server, [7, 40], request) == request()

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
    def test_responses_and_messages(self, server, path, stream):
        tool = {"type": "function", **PUT["function"]}
        if path == MESSAGES:
            tool = {"name": "put", "input_schema": PUT["function"]["parameters"]}
        body = BODIES[path](say(WRITTEN, step=2)) | {"tools": [tool]}
        fold = fold_message if path == MESSAGES else fold_response

        def request():
            return comparable(
                fold(named_events(server, path, **body)) if stream else server.post(path, **body)
            )

        assert broken(server, [3, 14], request) == request()

    @pytest.mark.parametrize(
        "steps", [[3, 4], [9], [12]], ids=["in the summary", "at its end", "in the reply"]
    )
    def test_a_compaction(self, server, steps):
        """The summary takes nine steps, and the reply after it follows the same script."""
        fields = {
            "input": saying(" tide" * 8),
            "context_management": [{"type": "compaction", "compact_threshold": 1}],
        }

        def request():
            return comparable(fold_response(named_events(server, RESPONSES, **fields)))

        unbroken = request()
        assert [item["type"] for item in unbroken["output"]] == ["compaction", "message"]
        assert broken(server, steps, request) == unbroken

    def test_choices_that_have_ended_are_running_or_have_not_begun(self, server):
        """The stub runs four sequences at once."""
        prompts = [say("Ash"), say(" oak", repeat=9), say(" elm", repeat=9), say(" yew", repeat=9)]

        def request():
            return server.post("/v1/completions", prompt=prompts, n=2, logprobs=1, seed=5, max_tokens=20)

        result = broken(server, [4], request)
        resent = [(each.request_id[-1], each.sampling_params.seed) for each in server.core.stub.received]
        assert resent == [("2", 5), ("3", 6), ("4", 5), ("5", 6), ("6", 5), ("7", 6)]
        unbroken = request()
        assert (result["choices"], result["usage"]) == (unbroken["choices"], unbroken["usage"])

    def test_tokens_that_wait_for_a_validation_are_not_written_twice(self, server, monkeypatch):
        async def after_the_restart(validation, value, choice):
            while server.restarts == restarts or not server.core.service.ready:
                await asyncio.sleep(0.01)

        monkeypatch.setattr("app.generation.receivers.Validation.error_in", after_the_restart)
        parameters = {"type": "object", "properties": {"n": {"type": "array", "uniqueItems": True}}}
        tool = {"type": "function", "function": {"name": "put", "strict": True, "parameters": parameters}}
        calls = [
            f'<tool_call>\n{{"name": "put", "arguments": {{"n": [{n}]}}}}\n</tool_call>' for n in range(5)
        ]
        restarts = server.restarts
        reply = broken(server, [70], lambda: streamed(server, saying("\n".join(calls)), tools=[tool]))
        assert [json.loads(arguments)["n"] for _, arguments in reply["calls"]] == [[n] for n in range(5)]

    def test_a_drawn_seed_is_kept(self, server):
        def seeds():
            return [each.sampling_params.extra_args["prefrontal_processors"][1] for each in first.received]

        first = server.core.stub
        first.received.clear()
        chosen = [{"name": "no_repeat_ngram", "args": {"size": 3}}]
        broken(server, [2], lambda: server.chat(saying("a b c d"), n=2, logits_processors=chosen))
        drawn, first = seeds(), server.core.stub
        assert seeds() == drawn and len(set(drawn)) == 2

    def test_many_streams(self, server):
        assert broken(server, [150, 150], lambda: run_streams(server.port, 4, repeat=40)) == {"exact": 4}


class TestWaiting:
    def test_everything_is_counted_once(self, server):
        expected = {
            "vllm:generation_tokens_total": 11,
            "vllm:prompt_tokens_total": server.post("/tokenize", messages=saying(" a", repeat=10))["count"],
            "vllm:request_success_total": 1,
            "vllm:time_to_first_token_seconds_count": 1,
            "vllm:inter_token_latency_seconds_count": 10,
            "vllm:request_generation_tokens_sum": 11,
            "prefrontal_resumed_requests_total": 1,
            "prefrontal_quarantined_requests_total": 0,
            "prefrontal_failed_generations_total": 0,
        }
        before = {name: server.metric(name) for name in expected}
        queued = server.metric("vllm:request_queue_time_seconds_sum")
        broken(server, [3, 3], lambda: server.chat(saying(" a", repeat=10)))  # The second brings a trial.
        assert {name: server.metric(name) - before[name] for name in expected} == expected
        assert server.metric("vllm:request_queue_time_seconds_sum") >= queued
        assert server.is_idle()

    def test_a_request_with_no_output_gets_a_503(self, server):
        server.kill_after(0)
        response = server.http.post(CHAT, json={"messages": saying("Not yet.")})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_unavailable")
        server.wait_ready()

    def test_a_stream_gets_keep_alives_and_its_client_may_leave(self, server):
        aborts = server.metric("vllm:request_success_total", finished_reason="abort")
        with server.http.stream("POST", CHAT, json={"messages": ENDLESS, "stream": True}) as response:
            pause(server)
            lines = response.iter_lines()
            for _ in range(3):
                assert ": keep-alive" in lines
            assert server.metric("prefrontal_open_sequences") == 1
            assert server.metric("vllm:num_requests_running") == 0
        wait_until(server.is_idle)
        server.may_load.set()
        server.wait_ready()
        assert all(each.request_id.endswith("-trial") for each in server.core.stub.received)
        assert server.metric("vllm:request_success_total", finished_reason="abort") == aborts + 1


@pytest.mark.parametrize("seconds", [0, 0.2])
def test_past_the_timeout_it_fails(seconds):
    with SupervisedServer("--resume-timeout", seconds) as server, ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(server.http.post, CHAT, json={"messages": ENDLESS})
        events = pool.submit(server.events, CHAT, messages=ENDLESS)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        pause(server)
        assert events.result()[-1]["error"]["code"] == "engine_unavailable"
        assert unstreamed.result().status_code == 503
        assert server.is_idle()


def test_a_reply_is_not_resumed_until_the_server_gives_up():
    with SupervisedServer("--max-engine-restarts", 4) as server:
        server.kill_after(40, 40, 40, 40)
        assert server.events(CHAT, messages=ENDLESS)[-1]["error"]["code"] == "engine_unavailable"
        server.wait_ready()
        assert (server.restarts, server.has_given_up.is_set()) == (4, False)


def test_a_supervisor_that_fails_gives_up(monkeypatch):
    with SupervisedServer() as server:
        monkeypatch.setattr("app.engine.launch.blame.Blame.diagnose", None)
        server.kill_after(0)
        server.http.post(CHAT, json={"messages": saying("a")})
        assert server.has_given_up.wait(60)
        assert server.supervisor.failure == "The engine's supervisor failed."
