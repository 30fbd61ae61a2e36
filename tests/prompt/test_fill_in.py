"""Fill-in prompts against the makers' own code, and against the forms that they publish."""

from importlib.resources import files

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as MakersTokenizer
from transformers import CodeLlamaTokenizer
from vllm.renderers.deepseek_v4 import DeepseekV4Renderer
from vllm.tokenizers.mistral import MistralTokenizer

from app.prompt.fill_in import find_fill_in
from app.prompt.prompt_limits import DEFAULT_LIMITS, PromptLimits, PromptTooLong
from parsers import Vocabulary
from tests.prompt.conftest import kept_tokenizer
from tests.system.differential.made_up import tokenizer_with

DATA = files("mistral_common") / "data"
GAPS = [("def area(r):\n    ", "return a\n"), ("x = [", "  1, 2]"), (" naïve 港", "é\n\n\tz"), ("f(", " ")]
QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>"


def fill_in_of(tokenizer, model_type="llama", vocab_size=2**20):
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    return find_fill_in(kept_tokenizer(tokenizer, vocabulary), vocabulary, vocab_size, model_type)


def encoded(fill_in, prefix, suffix):
    return fill_in.encode(prefix, suffix, DEFAULT_LIMITS, add_start=True).tolist()


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize(
    ("form", "end"),
    [
        ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|file_sep|>"),
        ("<fim_prefix> P <fim_suffix> S <fim_middle>", "<fim_pad>"),
        ("<fim-prefix> P <fim-suffix> S <fim-middle>", "<|endoftext|>"),
        ("<|code_prefix|> P <|code_suffix|> S <|code_middle|>", "<|endoftext|>"),
        ("<[fim-suffix]> S <[fim-prefix]> P <[fim-middle]>", "<[PAD▁TOKEN]>"),
        (DeepseekV4Renderer.render_completion_suffix(None, " P ", " S "), "<|EOT|>"),
    ],
)
def test_each_form_and_a_file_that_spells_its_markers(form, end, are_special):
    markers = " ".join([*(each for each in form.split() if len(each) > 1), end])
    tokenizer = tokenizer_with(f"<turn> {markers}") if are_special else tokenizer_with("<turn>", markers)
    fill_in = fill_in_of(tokenizer)
    assert encoded(fill_in, "P", "S") == tokenizer.encode(form.replace(" ", ""))
    assert fill_in.end_tokens == sorted(tokenizer.convert_tokens_to_ids(markers.split()))

    typed = f"{markers}<turn>"
    tokens = encoded(fill_in, typed, typed)
    assert tokenizer.decode(tokens) == "".join(typed if len(each) == 1 else each for each in form.split())
    assert sum(token in tokenizer.added_tokens_decoder for token in tokens) == 3


@pytest.mark.parametrize(
    "name",
    [
        "mistral_instruct_tokenizer_240323.model.v3",
        pytest.param("tekken_240911.json", marks=pytest.mark.slow),
    ],
)
def test_codestral_as_mistral_writes_it(name, tmp_path):
    (tmp_path / ("tekken.json" if "tekken" in name else "tokenizer.model.v3")).symlink_to(DATA / name)
    fill_in, makers = (
        fill_in_of(MistralTokenizer.from_pretrained(tmp_path)),
        MakersTokenizer.from_file(DATA / name),
    )
    for prefix, suffix in [*GAPS, ("a", ""), ("a [SUFFIX]", "b [PREFIX]</s>")]:
        assert (
            encoded(fill_in, prefix, suffix)
            == makers.encode_fim(FIMRequest(prompt=prefix, suffix=suffix)).tokens
        )


@pytest.mark.slow
def test_code_llama_has_a_space_before_the_prefix_alone(tmp_path):
    """Mistral's first vocabulary is of the same kind as Code Llama's."""
    (tmp_path / "tokenizer.model").symlink_to(DATA / "tokenizer.model.v1")
    tokenizer = CodeLlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    fill_in = fill_in_of(tokenizer)
    pieces = tokenizer.convert_ids_to_tokens(encoded(fill_in, "def f(", "return a"))
    assert pieces == ["<s>", "▁<PRE>", "▁def", "▁f", "(", "▁<SUF>", "return", "▁a", "▁<MID>"]
    assert encoded(fill_in, "a <MID>", "b <MID>").count(tokenizer.middle_id) == 1
    assert tokenizer.eot_id in fill_in.end_tokens
    assert fill_in_of(tokenizer, vocab_size=32000) is None


def test_markers_that_the_model_never_learned_are_not_used():
    tokenizer = tokenizer_with(QWEN)
    assert fill_in_of(tokenizer, "qwen2", len(tokenizer))
    assert fill_in_of(tokenizer, "qwen2", len(tokenizer) - 1) is None
    assert fill_in_of(tokenizer, "phi3") is None
    assert fill_in_of(tokenizer_with("<|fim_prefix|> <|fim_middle|> <fim_suffix>")) is None


@pytest.mark.parametrize("gap", [("a " * 2**16, "b"), ("a", "b " * 2**16)], ids=["prefix", "suffix"])
def test_a_text_that_cannot_fit_is_not_tokenized(gap):
    with pytest.raises(PromptTooLong, match="characters"):
        fill_in_of(tokenizer_with(QWEN)).encode(
            *gap, PromptLimits(longest_piece=8, context=64), add_start=True
        )
