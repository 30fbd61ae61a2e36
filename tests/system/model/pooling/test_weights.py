"""Pooling models on real weights and the real command, against sentence-transformers and transformers."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.adapters import write_adapter
from tests.support.binaries import install
from tests.support.client import wait_until
from tests.support.server import Server, environment
from tests.support.templates import CROSS_ENCODER, EMBEDDER, SMOLLM2

pytestmark = pytest.mark.slow

E5 = "intfloat/e5-small-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROBERTA = "FacebookAI/roberta-base"
TOLERANCE = 1e-4
QUERY = "What do giant pandas eat?"
SHORT = [
    "Giant pandas feed almost entirely on bamboo.",
    "The film was a dull, overlong mess.",
    "Paris is the capital of France, and a wonderful place in spring.",
    "Ünïcödé, 東京 and 🐼, with a typed [SEP] and\ttabs\n",
    "a",
]
TEXTS = [*SHORT, "", " ".join(f"Sentence {number} is about bamboo." for number in range(150))]


def serve(model, *flags):
    return Server(model, "--device", "cpu", *flags, env=environment(OMP_NUM_THREADS="1"))


def embed(server, texts, **fields):
    reply = server.openai.embeddings.create(model=server.model, input=texts, extra_body=fields)
    return np.array([each.embedding for each in reply.data])


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    difference = np.abs(np.array(ours) - np.array(theirs)).max()
    print(f"The largest difference is {difference:.1e}")
    assert difference < TOLERANCE


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """What sentence-transformers gives, by model."""
    folder = tmp_path_factory.mktemp("sentence-transformers")
    install(folder, "scikit-learn", f"numpy=={np.__version__}")
    python = install(folder, "--no-deps", "sentence-transformers", beside_project=True)
    jobs = {
        EMBEDDER: {"texts": TEXTS},
        E5: {"texts": TEXTS},
        CROSS_ENCODER: {"pairs": [[QUERY, text] for text in TEXTS]},
    }
    command = [python, Path(__file__).with_name("reference.py")]
    done = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def test_minilm_agrees_with_sentence_transformers_across_a_restart(reference):
    expected = np.array(reference[EMBEDDER])
    # vLLM would let these flags split a prompt between steps, which mean pooling can't take.
    splitting = ["--enable-chunked-prefill", "--enable-prefix-caching", "--long-prefill-token-threshold", 8]
    with serve(EMBEDDER, *splitting, "--hf-overrides", '{"is_matryoshka": true}') as server:
        server.wait_ready()
        assert_close(embed(server, TEXTS, truncate_prompt_tokens=-1), expected)
        shortened = expected[:2, :32] / np.linalg.norm(expected[:2, :32], axis=1, keepdims=True)
        assert_close(embed(server, TEXTS[:2], dimensions=32), shortened)
        scores = server.post("/score", queries=SHORT[0], documents=SHORT)["data"]
        assert_close([each["score"] for each in scores], expected[: len(SHORT)] @ expected[0])
        assert "/v1/embeddings" in server.log

        done = server.metric("vllm:prompt_tokens_total")
        with ThreadPoolExecutor() as pool:
            batch = pool.submit(embed, server, TEXTS * 100, truncate_prompt_tokens=-1)
            wait_until(lambda: server.metric("vllm:prompt_tokens_total") > done)
            server.engines()[0].kill()
            assert_close(batch.result(), np.tile(expected, (100, 1)))
        assert server.metric("prefrontal_resumed_requests_total") == 1
        wait_until(server.is_idle)


def test_e5_agrees_with_sentence_transformers_on_two_front_ends(reference):
    with serve(E5, "--api-server-count", 2) as server, ThreadPoolExecutor() as pool:
        server.wait_ready()
        each_alone = pool.map(lambda text: embed(server, text, truncate_prompt_tokens=-1)[0], TEXTS)
        assert_close(list(each_alone), reference[E5])


def test_the_cross_encoder_agrees_with_sentence_transformers(reference):
    with serve(CROSS_ENCODER) as server:
        server.wait_ready()
        results = server.post("/rerank", query=QUERY, documents=TEXTS, truncate_prompt_tokens=-1)["results"]
    assert results[0]["index"] == 0
    by_index = sorted(results, key=lambda result: result["index"])
    assert_close([result["relevance_score"] for result in by_index], reference[CROSS_ENCODER])


@torch.inference_mode()
def test_a_classifier_agrees_with_transformers():
    with serve(SENTIMENT) as server:
        server.wait_ready()
        data = server.post("/classify", input=SHORT)["data"]
        raw = server.post("/classify", input=SHORT, use_activation=False)["data"]
    inputs = AutoTokenizer.from_pretrained(SENTIMENT)(SHORT, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)(**inputs).logits
    assert [each["label"] for each in data[1:3]] == ["NEGATIVE", "POSITIVE"]
    assert_close([each["probs"] for each in data], logits.softmax(-1).tolist())
    assert_close([each["probs"] for each in raw], logits.tolist())


def test_the_longest_prompt_that_roberta_is_said_to_take_runs():
    with serve(ROBERTA) as server:
        server.wait_ready()
        reply = server.post("/v1/embeddings", input="a " * 600, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 512


@torch.no_grad()
def test_a_decoder_embeds_by_its_last_token_with_or_without_an_adapter(tmp_path):
    messages, layer = [{"role": "user", "content": QUERY}], "model.layers.29.mlp.down_proj"
    adapter = write_adapter(tmp_path / "tuned", {layer: (576, 1536)})
    flags = [
        "--runner",
        "pooling",
        "--convert",
        "embed",
        "--enable-lora",
        "--lora-modules",
        f"tuned={adapter}",
    ]
    with serve(SMOLLM2, *flags) as server:
        server.wait_ready()
        of_messages = server.post("/v1/embeddings", messages=messages)["data"][0]["embedding"]
        tuned, plain = embed(server, SHORT, model="tuned"), embed(server, SHORT)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")

    def expected(prompts):
        states = [model.model(torch.tensor([prompt])).last_hidden_state[0, -1] for prompt in prompts]
        return [(state / state.norm()).tolist() for state in states]

    assert_close([of_messages], expected([tokenizer.apply_chat_template(messages)["input_ids"]]))
    assert_close(plain, expected(tokenizer(SHORT)["input_ids"]))
    tensors = load_file(Path(adapter, "adapter_model.safetensors"))
    first, second = (tensors[f"base_model.model.{layer}.lora_{part}.weight"] for part in "AB")
    model.get_submodule(layer).weight += 2 * second @ first  # The adapter's alpha is twice its rank.
    assert_close(tuned, expected(tokenizer(SHORT)["input_ids"]))
    assert np.abs(tuned - plain).max() > 10 * TOLERANCE


@torch.inference_mode()
def test_a_decoder_scores_by_its_odds_of_yes_under_a_score_template():
    prompt = "<|im_start|>user\nDoes {document} answer {query}<|im_end|>\n<|im_start|>assistant\nAnswer:"
    template = prompt.format(query="{{ messages[0].content }}", document="{{ messages[1].content }}")
    head = {"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}
    flags = ["--runner", "pooling", "--convert", "classify", "--hf-overrides", json.dumps(head)]
    with serve(SMOLLM2, *flags, "--chat-template", template) as server:
        server.wait_ready()
        data = server.post("/score", queries=QUERY, documents=SHORT)["data"]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    answers = tokenizer.convert_tokens_to_ids(head["classifier_from_token"])
    inputs = [tokenizer(prompt.format(query=QUERY, document=text), return_tensors="pt") for text in SHORT]
    odds = [model(**each).logits[0, -1, answers].softmax(-1)[1].item() for each in inputs]
    assert_close([each["score"] for each in data], odds)
