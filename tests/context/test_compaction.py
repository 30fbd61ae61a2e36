"""The model writes a summary, and that stands for the history from then on."""

import re

import pytest
from anthropic.types.beta import BetaMessage
from openai.types.responses import CompactedResponse

from app.context.compaction import SUMMARY_REQUEST
from tests.context.agent_histories import CONTEXT, INSTRUCTIONS, Messages, Responses, filler, turns, user
from tests.support.client import KEYS, wait_until
from tests.support.protocols import MESSAGES, RESPONSES, comparable, named_events, respond, xml_call
from tests.support.wire import beside

COMPACT = f"{RESPONSES}/compact"
TRIGGER = {"type": "compaction_trigger"}
# As version 1 wrote it: a summary, a system message, a question, a step with its result, and a tool.
VERSION_1 = (
    "prefrontal-compaction:eyJzdW1tYXJ5IjoiPHN1bW1hcnkxPiIsImtlcHQiOlt7InJvbGUiOiJzeXN0ZW0iLCJ0ZXh0IjoiPH"
    "J1bGVzPiJ9LHsicm9sZSI6InVzZXIiLCJ0ZXh0IjoiPHRhc2s+In0seyJyb2xlIjoiYXNzaXN0YW50IiwicmVhc29uaW5nIjoiPH"
    "QwPiIsImNhbGxzIjpbeyJpZCI6ImMwIiwibmFtZSI6InJlYWQiLCJhcmd1bWVudHMiOiJ7XCJwYXRoXCI6XCI8cDA+XCJ9In1dfS"
    "x7InJvbGUiOiJ0b29sIiwidGV4dCI6IjxyMD4iLCJjYWxsX2lkIjoiYzAifV0sInRvb2xzIjpbeyJ0eXBlIjoiZnVuY3Rpb24iLC"
    "JuYW1lIjoiZm91bmQifV19"
)


def names(prompt):
    """The names of the texts that a prompt has."""
    return re.findall(r"<([a-z]\d+|summary\d+|task|now|next)>", prompt)


class TestAtAThreshold:
    def send(self, server, protocol, history, threshold=None, **fields):
        return server.post(
            protocol.path, **protocol.body(history, **protocol.compacting(threshold), **fields)
        )

    def test_below_it_nothing_happens(self, server, model, protocol):
        reply = self.send(server, protocol, protocol.steps(5), 1500)
        assert (protocol.compaction(reply), len(model.prompts)) == ([], 1)

    def test_one_that_the_context_has_no_room_for_is_lowered(self, server, model, protocol):
        body = protocol.body(protocol.steps(12), **protocol.compacting(100_000))
        reply = server.http.post(protocol.path, json=body)
        assert reply.headers["x-request-adjusted"] == f"context_management.trigger={CONTEXT - 256}"
        assert protocol.compaction(reply.json())

    def test_the_reply_follows_from_the_summary_and_the_newest_step(self, server, model, protocol):
        compactions = server.metric("prefrontal_context_edits_total", kind="compaction")
        server.post(protocol.path, **protocol.body(protocol.steps(7)))
        self.send(server, protocol, protocol.steps(7), 1000)
        plain, asking, answering = model.prompts
        assert names(asking) == names(plain)
        assert asking.startswith(plain.partition("<think>")[0])
        assert names(answering) == ["summary1", "task", "p6", "r6"]
        assert INSTRUCTIONS in answering and "Thinking back" not in answering
        assert server.metric("prefrontal_context_edits_total", kind="compaction") == compactions + 1

    def test_token_ids_are_those_of_the_reply_alone(self, server, model, protocol):
        reply = self.send(server, protocol, protocol.steps(7), 1000, return_token_ids=True)
        assert reply["prompt_token_ids"] == list(server.core.stub.received[-1].prompt_token_ids)
        written = server.post("/detokenize", tokens=reply["token_ids"])["prompt"]
        assert protocol.compaction(reply) and written == f"{model.reply}<|im_end|>"
        assert len(reply["token_logprobs"]) == len(reply["token_ids"]) == reply["usage"]["output_tokens"]

    def test_a_summary_alone_has_no_token_ids(self, server, model):
        asking = {"return_token_ids": True}
        response = server.post(RESPONSES, input=[*turns(3), TRIGGER], **asking)
        paused = Messages().compacting(1, pause_after_compaction=True)
        message = server.post(MESSAGES, **Messages().body([*turns(3), *user("<now>")], **paused, **asking))
        for reply in (response, message):
            assert reply["prompt_token_ids"] == reply["token_ids"] == reply["token_logprobs"] == []
        compacted = server.http.post(COMPACT, json={"input": turns(3), **asking})
        assert compacted.headers["x-request-adjusted"] == "return_token_ids=false"

    def test_it_goes_on_alike_with_the_whole_history_and_with_the_item_alone(self, server, model, protocol):
        history = [{"role": "system", "content": "<late>"}, *protocol.steps(7)]
        written = protocol.written(self.send(server, protocol, history, 1000))
        for earlier in (history, []):
            reply = self.send(server, protocol, [*earlier, *written, *user("<next>")], 1000)
            assert protocol.compaction(reply) == []
        _, answering, whole, pruned = model.prompts
        assert whole == pruned and whole.startswith(answering.partition("<think>")[0])
        assert names(whole) == ["summary1", "task", "p6", "r6", "next"]
        assert whole.count("<late>") == whole.count(INSTRUCTIONS) == 1

    def test_instructions_that_the_client_has_changed_win(self, server, model, protocol):
        history = [{"role": "system", "content": "<old>"}, *turns(9), *user("<now>")]
        written = protocol.written(self.send(server, protocol, history, 1000))
        history[0] = {"role": "system", "content": "<new>"}
        self.send(server, protocol, [*history, *written, *user("<next>")])
        assert "<new>" in model.prompts[-1] and "<old>" not in model.prompts[-1]

    def test_a_session_of_many_contexts_has_one_summary_at_a_time(self, server, model, protocol):
        history = user("<task>")
        for number in range(30):
            history += protocol.step(number, 200)
            history += protocol.compaction(self.send(server, protocol, history, 10**6))
            summaries = len(model.summary_prompts)
            opening = [f"summary{summaries}", "task"] if summaries else ["task"]
            assert names(model.prompts[-1])[: len(opening)] == opening
            assert names(model.prompts[-1])[-1] == f"r{number}"
        assert 4 <= summaries <= 14

    def test_a_large_question_is_answered_whole_and_then_left_to_the_summary(self, server, model, protocol):
        history = [*turns(2), *user(filler("now", 900))]
        history += protocol.written(self.send(server, protocol, history, 1000))
        assert filler("now", 900) in model.prompts[-1]
        self.send(server, protocol, [*history, *user("<next>")], 1000)
        assert names(model.prompts[-1]) == ["summary1", "next"]

    def test_a_prefill_is_continued(self, server, model):
        model.reply = " done."
        history = [*turns(9), *user("<now>"), {"role": "assistant", "content": "It is"}]
        reply = self.send(server, Messages(), history, 1000)
        assert model.prompts[-1].endswith("It is") and "It is" not in model.prompts[0]
        assert reply["content"][-1]["text"] == " done."

    def test_what_shapes_the_reply_leaves_the_summary_alone(self, server, model):
        model.reply = '</think>\n\n{"a": 1}'
        fields = {"stop": ["summary"], "text": {"format": {"type": "json_object"}}, "max_output_tokens": 9}
        self.send(
            server, Responses(), [*turns(9), *user("<now>")], 1000, temperature=0.5, min_tokens=3, **fields
        )
        asking, answering = (request.sampling_params for request in list(server.core.stub.received)[-2:])
        assert (asking.temperature, asking.min_tokens, asking.structured_outputs) == (0.5, 0, None)
        assert answering.structured_outputs and "<summary1>" in model.prompts[-1]

    @pytest.mark.parametrize(
        "fault",
        [{"stop_token_ids": [10**9]}, {"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}],
    )
    def test_a_faulty_request_is_refused_before_any_summary(self, server, model, fault):
        body = Responses().body(Responses().steps(9), **Responses().compacting(500), **fault)
        reply = server.http.post(RESPONSES, json=body)
        assert (reply.status_code, model.prompts) == (400, [])


class TestInParts:
    @pytest.mark.parametrize(
        "history",
        [
            lambda protocol: protocol.steps(60),
            lambda protocol: protocol.steps(2, 4000),
            lambda protocol: user("".join(filler(f"q{number}") + "\n" for number in range(60))),
        ],
        ids=["many steps", "long results", "one long question"],
    )
    def test_every_word_is_read_once_and_each_part_has_the_last_summary(
        self, server, model, protocol, history
    ):
        history = history(protocol)
        reply = server.post(protocol.path, **protocol.body(history, **protocol.compacting()))
        parts = model.summary_prompts
        assert 3 < len(parts) < 12 and protocol.compaction(reply)
        assert sum(part.count(" tide") + part.count("\ntide") for part in parts) == str(history).count(
            " tide"
        )
        read = [name for part in parts for name in names(part) if not name.startswith("summary")]
        assert read == names(str(history))
        for number, prompt in enumerate(model.prompts[1:], start=1):
            assert names(prompt)[0] == f"summary{number}"

    def test_arguments_that_are_longer_than_the_context(self, server, model):
        history = Responses().steps(2, 1)
        history[1]["arguments"] = f'{{"path": "{filler("p0", 3000)}"}}'
        server.post(COMPACT, **Responses().body(history))
        assert "</p0>" in "".join(model.prompts) and "<r1>" in model.prompts[-1]

    def test_instructions_that_leave_no_room_for_a_part(self, server, model):
        server.post(COMPACT, instructions=filler("rules", 1700), input=turns(9))
        assert names(model.prompts[0])[:2] == ["q0", "a0"] and "<rules>" not in model.prompts[0]


class TestFailure:
    @pytest.mark.parametrize(
        ("summary", "reason"),
        [
            ("Nothing comes to mind.\n</think>\n\n \n", "is empty"),
            ("It never closes its block.", "is empty"),
            ("</think>" + " on" * 600, "did not finish"),
            (f"</think>Let me look.\n\n{xml_call('read', path='a')}", "called a tool"),
        ],
        ids=["empty", "only reasoning", "cut", "a call"],
    )
    def test_it_is_an_error_and_nothing_stands_for_the_history(
        self, server, model, protocol, summary, reason
    ):
        model.summary = summary
        body = protocol.body(protocol.steps(7), **protocol.compacting(1000))
        reply = server.http.post(protocol.path, json=body)
        assert reply.status_code == 500 and reason in reply.json()["error"]["message"]
        streamed = server.http.post(protocol.path, json=body | {"stream": True})
        assert reason in streamed.text and "prefrontal-compaction" not in streamed.text
        assert streamed.status_code == 500 or "event: error" in streamed.text
        assert model.prompts == model.summary_prompts and not server.core.service.runs

    @pytest.mark.parametrize("first", [xml_call("read", path="a"), " on" * 600], ids=["a call", "cut"])
    def test_the_model_is_asked_again_without_tools(self, server, model, monkeypatch, first):
        def answer(ids):
            model.summary = "</think><summary2>" if model.prompts else f"</think>{first}"
            return model(ids)

        monkeypatch.setattr(server.core.stub, "answer", answer)
        server.post(RESPONSES, **Responses().body(Responses().steps(7), **Responses().compacting(1000)))
        assert ["<tools>" in prompt for prompt in model.prompts] == [True, False, True]
        assert names(model.prompts[1]) == names(model.prompts[0]) and "<summary2>" in model.prompts[2]

    def test_a_client_that_leaves_ends_the_summary(self, server, model):
        stub = server.core.stub
        stub.controls.is_paused = True
        try:
            with server.open_stream(RESPONSES, input=[*turns(3), TRIGGER]):
                wait_until(lambda: model.prompts)
            wait_until(lambda: not server.core.service.runs and not stub._sequences)
        finally:
            stub.controls.is_paused = False

    def test_a_key_needs_one_sequence_and_pays_for_the_summary(self, server, model, tmp_path):
        (tmp_path / "keys").write_text(f"{KEYS['ada']} name=solo max_sequences=1 tokens_per_minute=3000\n")
        with beside(server, KEYS["ada"], api_key_file=str(tmp_path / "keys")) as keyed:
            usage = keyed.post(COMPACT, input=turns(60))["usage"]
            counted = keyed.metric("prefrontal_usage_tokens_total", key="solo")
            assert counted == usage["total_tokens"] > 6000
            assert keyed.http.post(COMPACT, json={"input": turns(1)}).status_code == 429
            assert not any(keyed.service.admission.counts[2:5])


class TestResponses:
    def test_the_route_gives_one_item(self, server, model):
        reply = server.post(COMPACT, input=turns(3), instructions=INSTRUCTIONS)
        compacted = CompactedResponse.model_validate(reply, strict=True)
        assert [item.type for item in compacted.output] == ["compaction"]
        assert compacted.usage.input_tokens == len(server.core.stub.received[-1].prompt_token_ids)
        server.post(RESPONSES, input=[*reply["output"], *user("<next>")])
        assert names(model.prompts[-1]) == ["summary1", "next"] and INSTRUCTIONS not in model.prompts[-1]
        assert re.findall(r"<\|im_start\|>(\w+)", model.prompts[-1]) == ["user", "assistant"] * 2

    def test_a_call_stays_for_the_result_that_is_to_come(self, server, model):
        *history, result = Responses().steps(3)
        server.post(RESPONSES, input=[*server.post(COMPACT, input=history)["output"], result])
        assert names(model.prompts[-1]) == ["summary1", "p2", "r2"]

    @pytest.mark.parametrize("fields", [{"instructions": "a"}, {"input": "a", "stream": True}])
    def test_the_route_refuses(self, server, fields):
        assert server.http.post(COMPACT, json=fields).status_code == 400

    @pytest.mark.parametrize("words", [1, 150])
    def test_a_stream_says_what_the_whole_reply_does(self, server, model, words):
        model.summary = "</think>Tide" + " on" * words
        reply = respond(server, **Responses().body(Responses().steps(7), **Responses().compacting(1000)))
        assert [item["type"] for item in reply["output"]] == ["compaction", "reasoning", "message"]
        sizes = [len(request.prompt_token_ids) for request in list(server.core.stub.received)[-2:]]
        assert [reply[key]["input_tokens"] for key in ("compaction_usage", "usage")] == sizes

    def test_after_a_trigger_the_questions_that_the_client_keeps_stay(self, server, model):
        rules = {"role": "developer", "content": "<rules>"}
        model.summary = "</think><summary1>"
        (item,) = respond(server, input=[rules, *Responses().steps(30), TRIGGER])["output"]
        server.post(RESPONSES, input=[rules, *user("<task>"), item])
        assert names(model.prompts[-1]) == ["task", "summary1"] and model.prompts[-1].count("<rules>") == 1
        server.post(RESPONSES, input=[rules, *Responses().steps(30), TRIGGER, item])
        assert names(model.prompts[-1]) == ["summary1"]

    @pytest.mark.parametrize(
        "content", ["gAAAAB", "prefrontal-compaction:e30=", "prefrontal-compaction:!", 7]
    )
    def test_an_item_that_cannot_be_read_stands_for_nothing(self, server, model, content):
        history = [*turns(1), {"type": "compaction", "encrypted_content": content}, *user("<next>")]
        reply = server.http.post(RESPONSES, json={"input": history})
        assert "history.other=text" in reply.headers["x-request-adjusted"]
        assert names(model.prompts[0]) == ["q0", "a0", "next"]

    def test_version_1_opens(self, server, model):
        server.post(RESPONSES, input=[{"type": "compaction", "encrypted_content": VERSION_1}])
        assert names(model.prompts[0]) == ["summary1", "task", "t0", "p0", "r0"]
        assert "<rules>" in model.prompts[0] and '"name": "found"' in model.prompts[0]

    def test_tools_that_a_search_found_can_still_be_called(self, server, model):
        found = {"type": "function", "name": "found", "defer_loading": True}
        search = [
            {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {}},
            {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [found]},
        ]
        tools = [{"type": "tool_search", "execution": "client"}]
        history = [*user("<task>"), *search]
        for _ in range(2):
            history = server.post(COMPACT, input=history, tools=tools)["output"]
        model.reply = f"</think>{xml_call('found')}"
        reply = server.post(RESPONSES, input=history, tools=tools)
        assert '"name": "found"' in model.prompts[-1] and reply["output"][-1]["name"] == "found"

    @pytest.mark.parametrize("background", [False, True])
    def test_a_stored_history_keeps_everything(self, server, model, tmp_path, background):
        with beside(server, store=str(tmp_path / "responses.db")) as stored:
            fields = Responses().compacting(1000) | {"background": background}
            events = named_events(stored, RESPONSES, input=[*turns(12), *user("<now>")], **fields)
            first = stored.http.get(f"{RESPONSES}/{events[-1]['response']['id']}").json()
            assert first == events[-1]["response"] and first["compaction_usage"]
            second = stored.post(RESPONSES, input="<next>", previous_response_id=first["id"])
            assert names(model.prompts[-1]) == ["summary1", "now", "next"]
            listed = stored.openai.responses.input_items.list(second["id"], order="asc", limit=100).data
            assert (len(listed), listed[0].content[0].text, listed[25].type) == (
                29,
                filler("q0"),
                "compaction",
            )
            stored.post(COMPACT, previous_response_id=second["id"])
            assert names(model.prompts[-1]) == ["summary1", "now", "next"]


class TestMessages:
    @pytest.mark.parametrize("words", [1, 150])
    def test_the_sdk_folds_a_stream_into_the_whole_reply(self, server, model, words):
        model.summary = "</think>Tide" + " on" * words
        body = Messages().body(Messages().steps(7), **Messages().compacting(1000), model=server.model)
        whole = BetaMessage.model_validate(server.post(MESSAGES, **body), strict=True)
        with server.anthropic.beta.messages.stream(**body) as stream:
            folded = stream.get_final_message()
        assert comparable(folded.model_dump(exclude_none=True)) == comparable(
            whole.model_dump(exclude_none=True)
        )
        assert (whole.content[0].content, whole.stop_reason) == ("Tide" + " on" * words, "end_turn")
        sizes = [len(request.prompt_token_ids) for request in list(server.core.stub.received)[-2:]]
        assert [each.input_tokens for each in folded.usage.iterations] == sizes
        assert folded.usage.input_tokens == sizes[1]

    def test_after_a_pause_the_question_is_answered(self, server, model):
        history = [*turns(3), *user("<now>")]
        fields = Messages().compacting(1, pause_after_compaction=True, instructions="Name the lamps.")
        paused = server.post(MESSAGES, **Messages().body(history, **fields))
        assert (paused["stop_reason"], len(paused["content"])) == ("compaction", 1)
        assert "Name the lamps." in model.prompts[0] and model.prompts == model.summary_prompts
        reply = server.post(MESSAGES, **Messages().body([*history, *Messages().written(paused)], **fields))
        assert reply["stop_reason"] == "end_turn" and len(model.prompts) == 2
        assert names(model.prompts[1]) == ["summary1", "now"]

    def test_summarize_gives_the_block_alone(self, server, model):
        model.reply = "</think>In the client's words."
        options = {"type": "summarize", "instructions": "Be brief."}
        reply = server.post(MESSAGES, **Messages().body(turns(2), compaction=options))
        assert names(model.prompts[0])[-1] == "a1" and SUMMARY_REQUEST not in model.prompts[0]
        assert [block["content"] for block in reply["content"]] == ["In the client's words."]
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("compaction", 0)
        both = Messages().body(turns(2), compaction=options, **Messages().compacting())
        assert server.http.post(MESSAGES, json=both).status_code == 400

    @pytest.mark.parametrize("role", ["assistant", "user"])
    @pytest.mark.parametrize(("content", "kept"), [("<summary7>", ["summary7"]), (None, ["q0", "a0", "now"])])
    def test_any_block_with_a_summary_stands_for_what_came_before(self, server, model, role, content, kept):
        block = {"type": "compaction", "content": content, "encrypted_content": "Eo8BCk"}
        history = [*turns(1), *user("<now>"), {"role": role, "content": [block]}, *user("<next>")]
        reply = server.http.post(MESSAGES, json=Messages().body(history))
        assert names(model.prompts[0]) == [*kept, "next"] and "x-request-adjusted" not in reply.headers

    def test_the_tool_runner_goes_on_without_a_thread(self, server, model):
        fields = {"model": server.model, "max_tokens": 99, "messages": user("<task>"), "tools": []}
        assert server.anthropic.beta.messages.tool_runner(**fields).until_done().content[-1].text == "Done."

    def test_counting_makes_no_summary(self, server, model):
        body = Messages().body(Messages().steps(30), **Messages().compacting(1000))
        assert server.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"] > CONTEXT
        assert not model.prompts

    def test_loaded_and_added_tools_stay(self, server, model):
        tools = [{"name": "search_tools", "input_schema": {}}]
        tools += [{"name": name, "input_schema": {"type": "object"}, "defer_loading": True} for name in "ab"]
        call, result = Messages().step(0, name="search_tools")
        result["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "a"}]
        definition = {"name": "c", "input_schema": {"type": "object"}}
        added = {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": definition}}]}
        history = [*user("<task>"), call, result, added]
        for _ in range(2):
            body = Messages().body(history, tools=tools, compaction={"type": "summarize"})
            history = Messages().written(server.post(MESSAGES, **body))
        server.post(MESSAGES, **Messages().body(history, tools=tools))
        assert re.findall(r'"name": "(\w)"', model.prompts[-1]) == ["a", "c"]
