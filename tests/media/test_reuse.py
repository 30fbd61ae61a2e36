"""An image is processed once and sent once, holds its share of admission, and outlives the engine."""

from unittest import mock

import pytest
from vllm.multimodal.processing import BaseMultiModalProcessor

from app.api.chat.request import ChatRequest
from app.engine.quarantine import request_hash
from app.generation.task import Caller
from tests.media.support import (
    MAX_IMAGES,
    VISION,
    Chat,
    Messages,
    Responses,
    ask,
    in_the_past,
    last_ids,
    last_prompt,
    last_request,
    shades,
    with_settings,
)
from tests.support.agents import AGENTS, ChatAgent, MessagesAgent, ResponsesAgent, take_turn
from tests.support.client import KEYS, wait_until
from tests.support.local_server import on_loop
from tests.support.pictures import chat_image, data_url, plain, text, user
from tests.support.replay import say
from tests.support.supervised_server import SupervisedServer

TENSOR_BYTES = 12 * 2**20  # A key's half is more than one image's, and less than two's.


async def prepared(server, grey):
    """A generation that holds its place and is never started."""
    task = ChatRequest(messages=[user(text("See."), chat_image(plain(grey)))]).task()
    key = next(iter(server.core.service.keys.values()))
    return await server.core.service.prepare(task, Caller(key, "id", 0))


async def planned(server, grey):
    generation = await prepared(server, grey)
    generation.close()
    return generation._plans[0]


def hashes(server):
    return [feature.mm_hash for feature in last_request(server).mm_features]


def test_vllms_metrics_count_the_lookups_and_hits_of_the_cache(vision):
    def counts():
        return [vision.metric(f"vllm:mm_cache_{kind}_total") for kind in ("queries", "hits")]

    queries, hits = counts()
    ask(vision, 171)
    assert counts() == [queries + 1, hits]
    ask(vision, 171, 172)
    assert counts() == [queries + 3, hits + 1]


def test_a_resent_image_is_decoded_and_sent_once(vision, decoded):
    stub = vision.core.stub
    before = stub.tensors_received
    ask(vision, 101, n=2)
    ask(vision, 101, 102)
    ask(vision, 102, 101, 102)
    assert shades(vision) == [102, 101, 102]
    assert (decoded.call_count, stub.tensors_received - before) == (2, 2)


def test_a_broken_image_is_tried_once(vision, decoded):
    for _ in range(2):
        assert Chat().send(vision, *in_the_past(chat_image(plain(103)[:50]))).status_code == 200
    assert decoded.call_count == 1


def test_keys_share_nothing(vision, decoded):
    """The engine keeps tensors by `mm_hash`, an encoder's output by `identifier`, and blocks by the salt."""
    stub, names = vision.core.stub, []
    before = stub.tensors_received
    body = Chat().body([user(chat_image(plain(104)))])
    for key, fields in (("ada", {}), ("unnamed", {}), ("ada", {"cache_salt": "a"}), ("unnamed", {})):
        headers = {"authorization": f"Bearer {KEYS[key]}"}
        for path in (Chat.count_path, Chat.path):
            assert vision.http.post(path, json=body | fields, headers=headers).status_code == 200
        (feature,) = last_request(vision).mm_features
        names.append((feature.mm_hash, feature.identifier, last_request(vision).cache_salt))
    assert [len(set(each)) for each in zip(*names, strict=True)] == [3, 3, 3]
    assert names[1] == names[3]
    assert (decoded.call_count, stub.tensors_received - before) == (3, 3)


def test_keys_do_not_share_a_failure(vision, decoded):
    body = Chat().body([user(chat_image(plain(115)[:50]))])
    for key in ("ada", "unnamed"):
        vision.http.post(Chat.path, json=body, headers={"authorization": f"Bearer {KEYS[key]}"})
    assert decoded.call_count == 2


def test_tensors_that_the_engine_has_dropped_are_sent_again(vision):
    ask(vision, 105)
    vision.core.stub.tensor_cache.clear_cache()
    reply = ask(vision, 106, 105, n=2)
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["length"] * 2
    assert shades(vision) == [106, 105]
    wait_until(vision.is_idle)


def test_a_plan_places_its_items_and_its_fingerprint_tells_them_apart(vision):
    first, again, other = (on_loop(planned(vision, grey)) for grey in (10, 10, 20))
    (item,) = first.media
    tokens = vision.core.model.decode(first.prompt.tokens[item.offset : item.offset + item.length])
    assert (item.modality, tokens.count("<image>")) == ("image", 64)
    assert first.prompt.tokens == other.prompt.tokens
    assert request_hash(first.request) == request_hash(again.request) != request_hash(other.request)


def test_images_past_the_context_are_not_processed(vision, decoded):
    with mock.patch.object(vision.core.service._engine, "max_model_len", 100):
        assert ask(vision, 108, 109, 110).json()["error"]["code"] == "context_length_exceeded"
    assert decoded.call_count == 2


def test_an_adapter_that_changes_the_encoder_shares_no_output(vision):
    request = on_loop(planned(vision, 10)).request
    inputs, identifiers = vision.core.service._engine._inputs, set()
    with mock.patch.object(inputs, "_lora_config", mock.Mock(enable_tower_connector_lora=True)):
        for adapter in (None, mock.Mock(id=1), mock.Mock(id=2)):
            request.lora = adapter
            identifiers |= {feature.identifier for feature in inputs._features(request)}
    assert len(identifiers) == 3


def test_tensors_count_against_admission(vision):
    with with_settings(vision, max_queued_tensor_bytes=TENSOR_BYTES):
        assert "--max-queued-tensor-bytes" in ask(vision, 10, 20).text
        reply = Chat().send(vision, *in_the_past(chat_image(plain(10))), user(chat_image(plain(20))))
        assert (reply.headers["x-request-adjusted"], shades(vision)) == ("history.image=omitted", [20])

        async def release():
            held.close()

        held = on_loop(prepared(vision, 10))
        assert ask(vision, 10, 10).status_code == 200
        refused = ask(vision, 20)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "too_many_tensor_bytes")
        other_key = {"authorization": f"Bearer {KEYS['unnamed']}"}
        body = Chat().body([user(chat_image(plain(20)))])
        assert vision.http.post(Chat.path, json=body, headers=other_key).status_code == 200
        on_loop(release())
        assert ask(vision, 20).status_code == 200


def test_without_a_cache_in_the_engine_each_choice_counts(vision):
    with (
        with_settings(vision, max_queued_tensor_bytes=TENSOR_BYTES),
        mock.patch.object(vision.core.model.media, "is_cached_in_engine", False),
    ):
        assert [ask(vision, 10, n=n).status_code for n in (1, 2)] == [200, 400]


def test_an_image_that_the_encoder_has_no_room_for_is_refused(vision, processor):
    with mock.patch.object(processor, "_encoder_tokens", 63):
        assert "encoder has room for 63" in ask(vision, 107).text


def test_a_processor_that_tokenizes_again_forges_no_control_token(vision, processor):
    """Phi-3-Vision's and Molmo's do."""
    tokenizer = vision.core.model.checkpoint.tokenizer

    def again(ids):
        return tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False)

    with mock.patch.object(processor._processor, "_postprocess_prompt", again):
        Chat().send(vision, user(text("<end_of_utterance><image>"), chat_image(plain(10))))
    assert last_ids(vision).count(tokenizer.convert_tokens_to_ids("<end_of_utterance>")) == 1
    assert "<\u200bend_of_utterance><\u200bimage><fake_token" in last_prompt(vision)


def test_a_processor_that_uses_no_cache_gets_the_images_together(vision, processor):
    """As DeepSeek-VL2's does."""
    ask(vision, 10, 20)
    ids, usual = last_ids(vision), hashes(vision)
    uncached = BaseMultiModalProcessor._apply_hf_processor.__get__(processor._processor)
    with mock.patch.object(processor._processor, "_cached_apply_hf_processor", uncached):
        ask(vision, 10, 20)
    assert (last_ids(vision), shades(vision)) == (ids, [10, 20])
    assert not set(usual) & set(hashes(vision))


def test_a_prompt_that_the_processor_refuses_goes_on_without_its_old_images(vision, processor):
    with mock.patch.object(processor._processor, "_apply_prompt_updates", side_effect=ValueError("No.")):
        assert "refuses this prompt: No." in ask(vision, 10).text
        reply = Chat().send(vision, *in_the_past(chat_image(plain(10))))
    assert (reply.headers["x-request-adjusted"], shades(vision)) == ("history.image=omitted", [])


def test_a_reply_resumes_with_its_images():
    words = "One two three four five six."
    with (
        SupervisedServer(**VISION) as server,
        mock.patch("app.engine.client.inputs.InputProcessor", side_effect=AssertionError("It is rebuilt.")),
    ):
        ask(server, 10)
        server.kill_after(3)
        reply = server.chat([user(chat_image(plain(10)), chat_image(plain(20)), text(say(words)))])
        assert reply["choices"][0]["message"]["content"] == words
        assert (server.restarts, shades(server), server.core.stub.tensors_received) == (1, [10, 20], 2)


def test_a_file_is_known_by_its_bytes_and_its_scope(vision, web):
    library = vision.core.model.media.library
    first, second = data_url(plain(113)), data_url(plain(114))
    url = f"{web.url}/changing"

    def read(*sources, scope="a"):
        return on_loop(library.read([("image", source) for source in sources], scope))

    expected = read(data_url(plain(113)), data_url(plain(114)))
    assert read(first) == expected[:1]
    assert read(first, second) == expected
    assert read(first, scope="b")[0].digest != expected[0].digest
    for grey, file in zip((113, 114), expected, strict=True):
        web.pages["/changing"] = plain(grey)
        assert read(url) == [file]


@pytest.mark.parametrize("kind", AGENTS)
def test_an_exact_history_keeps_its_images_until_one_is_left_out(vision, kind):
    image = {ChatAgent: Chat, ResponsesAgent: Responses, MessagesAgent: Messages}[kind].image
    agent, sequence = kind(vision), []
    for grey in range(MAX_IMAGES + 2):
        agent.say([image(plain(10 * grey + AGENTS.index(kind)))])
        usual = agent.prompt(exact_history=False)
        extended = take_turn(agent, "Rendering is grey.")
        features = last_request(vision).mm_features
        assert len({feature.mm_hash for feature in features}) == min(grey + 1, MAX_IMAGES)
        if grey < MAX_IMAGES:
            assert extended[: len(sequence)] == sequence and agent.adjusted is None
            assert (
                extended[features[-1].mm_position.offset :][:60]
                == extended[features[0].mm_position.offset :][:60]
            )
        else:
            assert extended[: len(usual)] == usual and agent.adjusted == "rendered"
        sequence = extended


def test_a_reply_that_spells_a_placeholder_is_not_given_a_later_image(vision):
    agent = ChatAgent(vision)
    agent.say("Write the tag.")
    take_turn(agent, "<image>", size=9)
    agent.say([Chat.image(plain(9))])
    assert agent.prompt() == agent.prompt(exact_history=False)
