"""Where a question's prompt ends and what its labels are, over real templates and tokenizers."""

import shutil
from importlib.resources import files

import pytest
from transformers import LlamaTokenizer

from app.decisions.labels import Labeller
from app.decisions.questions import Option, Question, asking
from app.errors import ApiError
from app.prompt import Conversation, Message, PromptBuilder, TextPart, load_template, select_model_family
from parsers import Parser, Vocabulary
from tests.gpu.worker import toy_model
from tests.prompt.conftest import keep_every_tokenizer  # noqa: F401
from tests.prompt.samples import ALL_TEMPLATES
from tests.prompt.test_code_renderers import DEEPSEEK
from tests.prompt.test_code_renderers import load as load_code_renderer
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3, template_path

INPUT = [
    Message("system", "Be fair."),
    Message("user", "Hi."),
    Message("assistant", "Hello."),
    Message("user", "Rain."),
]


class Model:
    def __init__(self, builder, vocabulary):
        self.builder, self.vocabulary, self.family = builder, vocabulary, builder._family
        self.labeller = Labeller(builder, vocabulary, self.family, len(vocabulary.pieces))

    @classmethod
    def of(cls, template, tokenizer=None, vocabulary=None):
        if tokenizer is None:
            tokenizer, vocabulary = load(SMOLLM2)
        source = load_template(tokenizer, str(template_path(template)))
        family = select_model_family(tokenizer, (), template=source, renderer=None).family
        return cls(PromptBuilder(tokenizer, vocabulary, family, template=source), vocabulary)

    def ask(self, kind, count, messages=INPUT):
        question = Question(
            kind, [TextPart("Wet?")], [Option(f"v{at}") for at in range(count)], "questions[0]"
        )
        conversation, labels = asking(Conversation(messages, parts_are_lines=True), question, self.labeller)
        return self.labeller.at_answer(self.builder.build(conversation, thinking=False)), labels

    def text(self, tokens):
        return b"".join(self.vocabulary.pieces[token] for token in tokens).decode()

    def check(self, kind, count):
        """Each label is in the prompt, has tokens of its own, and is the whole answer if it comes next."""
        prompt, labels = self.ask(kind, count)
        tokens = [token for label in labels for token in label.token_ids]
        assert len(labels) == count and len(set(tokens)) == len(tokens) <= 256
        assert len({len(label.text) for label in labels}) == 1 or kind == "predicate"
        text = self.text(prompt.tokens)
        assert all(each.content in text for each in INPUT)
        for at, label in enumerate(labels):
            assert kind == "predicate" or f"\n{label.text}. v{at}\n" in text
            assert {self.text([each]).strip().lower() for each in label.token_ids} == {label.text.lower()}
        for label in (labels[0], labels[-1]):
            parsed = Parser(self.family, self.vocabulary, prompt_tail=prompt.tail).parse(label.token_ids[:1])
            assert (parsed.reasoning, parsed.content.strip()) == ("", label.text)
        assert text.endswith(prompt.tail.rstrip(" "))
        return prompt, labels

    def check_all(self):
        for kind, count in (("predicate", 2), ("score", 10), ("choice", 25), ("choice", 26), ("choice", 255)):
            self.check(kind, count)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_a_label_is_the_answer_in_every_template(name):
    model = Model.of(name)
    model.check_all()
    # The prompt and a label are cut as the tokenizer would cut their text.
    prompt, labels = model.ask("choice", 255)
    for label in labels[::50]:
        tokens = [*prompt.tokens[-20:], *label.token_ids]
        assert model.builder.encode_markup(model.text(tokens))[-10:] == tokens[-10:]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3_thinking_2507", "<|im_start|>assistant\n<think>\n\n</think>\n\nAA"),
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n\n</think>\n\nAA"),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>AA"),
        ("smolvlm", "<end_of_utterance>\nAssistant: AA"),
    ],
)
def test_the_prompt_goes_on_to_where_the_template_writes_an_answer(name, ending):
    model = Model.of(name)
    prompt, (label, *_) = model.ask("choice", 255)
    assert model.text([*prompt.tokens, *label.token_ids]).endswith(ending)


def test_a_vocabulary_of_bytes_has_labels_for_fewer_options():
    tokenizer = toy_model.tokenizer()
    model = Model.of("qwen3", tokenizer, Vocabulary.from_tokenizer(tokenizer))
    model.check("choice", 61)
    assert [label.text for label in model.ask("predicate", 2)[1]] == ["A", "B"]
    with pytest.raises(ApiError, match=r"labels for 61 options, and questions\[0\] has 62"):
        model.ask("choice", 62)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_renderers_that_are_code(mode):
    builder, _, vocabulary = load_code_renderer(mode)
    Model(builder, vocabulary).check_all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "llama3_1", "mistral", "smolvlm"])
def test_another_byte_level_tokenizer(name):
    Model.of(name, *load(SMOLLM3)).check_all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "phi4", "mistral", "smolvlm"])
def test_sentencepiece(name, tmp_path):
    """Mistral 7B's tokenizer, which has 32,000 pieces and puts a space before a text."""
    shutil.copy(files("mistral_common") / "data/tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer = LlamaTokenizer.from_pretrained(tmp_path)
    Model.of(name, tokenizer, Vocabulary.from_tokenizer(tokenizer)).check_all()
