"""vLLM's poolers: a Qwen3 as an embedder, and a BERT as a cross-encoder."""

from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import TOLERANCE, serve, together
from tests.support.client import wait_until

pytestmark = pytest.mark.slow

STORY = "the tide turns twice a day and the boats go out with it"


class TestEmbedder:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, folder):
        return tiny_models.dense(folder).model

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, model):
        with serve(
            folder, "--runner", "pooling", "--convert", "embed", "--max-num-batched-tokens", 32
        ) as server:
            yield server

    def assert_embeds(self, server, model, texts):
        reply = server.post("/v1/embeddings", input=texts)
        for text, found in zip(texts, reply["data"], strict=True):
            last = model(torch.tensor([tiny_models.tokenizer().encode(text)])).last_hidden_state[0, -1]
            assert found["embedding"] == pytest.approx((last / last.norm()).tolist(), abs=TOLERANCE)

    def test_a_prompt_in_chunks_and_then_from_the_prefix_cache(self, server, model):
        self.assert_embeds(server, model, [STORY, "ebb"])
        hits = server.metric("vllm:prefix_cache_hits_total")
        self.assert_embeds(server, model, [f"{STORY} again"])
        wait_until(lambda: server.metric("vllm:prefix_cache_hits_total") > hits)

    def test_a_batch_goes_on_after_sigkill(self, server, model):
        done = server.metric("vllm:request_success_total")

        def kill():
            wait_until(lambda: server.metric("vllm:request_success_total") > done)
            server.engines()[0].kill()

        together(partial(self.assert_embeds, server, model, [f"{n} {STORY}" for n in range(16)]), kill)
        assert server.metric("prefrontal_resumed_requests_total") == 1


def test_a_cross_encoder_gets_each_pair_with_its_token_types(tmp_path):
    model, query, documents = tiny_models.cross_encoder(tmp_path), "high tide", [STORY, "ebb", "at noon"]
    pairs = AutoTokenizer.from_pretrained(tmp_path)([query] * 3, documents, padding=True, return_tensors="pt")
    assert pairs["token_type_ids"].any()
    with serve(tmp_path, "--max-num-batched-tokens", 256) as server:
        reply = server.post("/score", queries=query, documents=documents, use_activation=False)
    expected = model(**pairs).logits[:, 0].tolist()
    assert [each["score"] for each in reply["data"]] == pytest.approx(expected, abs=TOLERANCE)
