"""Real chat templates are the oracle: what one renders must parse back."""

import json
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError, meta
from transformers.utils.chat_template_utils import _compile_jinja_template

from parsers import Parser, Start, detect_family
from parsers.family import EFFORTS
from tests.parsers import generated
from tests.parsers.harness import TOKENIZERS, Run, examples
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3, TEMPLATES

# The first pattern that matches a template's name gives its family.
FAMILIES = {
    r"deepseekv3_v[56]": "deepseek_v31",
    r"deepseekv3|deepseek_r1": "deepseek_r1",
    r"deepseekv4_1": "deepseek_v41",
    r"gemma4|diffusion_gemma": "gemma4",
    r"glm4moe": "glm45",
    r"glm5_3": "glm53",
    r"glm": "glm47",
    r"gptoss": "gpt_oss",
    r"inkling": "inkling",
    r"muse": "muse",
    r"llama3_[12](_training)?$": "llama3_json",
    r"mistral_large_4": "mistral_large_4",
    r"mistral_medium": "mistral",
    r"nemotron": "nemotron_v3",
    r"qwen3_([568]|coder)": "qwen_xml",
    r"qwen3|qwen2_5(?!_vl)": "hermes",
    r"laguna|lfm2_2_5|lfm2_v3|olmo3_think": "think",
}
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
TURN_ENDS = (
    r"(<\|(im_end|eot_id|return|user|observation)\|>|<｜end▁of▁sentence｜>"
    r"|<turn\|>|<\|tool_response>|</s>)\s*\Z"
)
# How some of DeepSeek's templates want a past turn.
TEXT_ARGUMENTS = r"deepseek_r1|deepseekv3_v3|deepseekv3(_v\d)?$"
CALLS_ONLY_BESIDE_NULL = r"deepseek_r1_distill|deepseekv3_v3"
REASONING_IN_CONTENT = r"deepseekv3_v[56]_training"
USER = {"role": "user", "content": "QUESTION"}


def expected_family(name):
    return next((family for pattern, family in FAMILIES.items() if re.match(pattern, name)), None)


# The others are read back in `derivation/test_selection.py`.
OURS = [name for name in NAMES if expected_family(name) not in (None, "think", "inkling", "muse")]


class Template:
    def __init__(self, name):
        source = (TEMPLATES / f"{name}.jinja").read_text()
        self.name = name
        self.family = detect_family(source)
        self._template = _compile_jinja_template(source)
        # A name that a template gives a default is read too, though it is declared.
        self.variables = set(re.findall(r"\w+", source)) & (
            meta.find_undeclared_variables(self._template.environment.parse(source)) | {"reasoning_effort"}
        )

    def after_question(self, *replies, enabled=True, effort=None):
        variables = self.family.thinking_variables(enabled, effort, self.variables)
        return self._template.render(
            messages=[USER, *replies],
            add_generation_prompt=not replies,
            bos_token="",
            eos_token="</s>",
            **variables,
        ).partition("QUESTION")[2]

    def start(self, enabled):
        tail = self.after_question(enabled=enabled)
        return Parser(self.family, TOKENIZERS["text"].vocabulary, prompt_tail=tail).start

    def reply(self, reasoning, content, calls):
        """The prompt's tail and the output after it, split where the model would begin to write."""
        rendered = re.sub(TURN_ENDS, "", self.after_question(self._message(reasoning, content, calls)))
        for enabled in (True, False):
            if rendered.startswith(tail := self.after_question(enabled=enabled)):
                return tail, rendered[len(tail) :]
        # The past turn lacks the block that the generation prompt writes.
        tail = self.after_question().partition("<think>")[0].partition("</think>")[0]
        tail = tail.partition("<|channel>")[0]
        assert rendered.startswith(tail), (tail, rendered)
        return tail, rendered[len(tail) :]

    def _message(self, reasoning, content, calls):
        form = json.dumps if re.match(TEXT_ARGUMENTS, self.name) else dict
        if re.match(REASONING_IN_CONTENT, self.name) and not calls:
            content = f"{reasoning}</think>{content}"
        message = {"role": "assistant", "content": content}
        if self.family.reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if calls:
            functions = [{"name": name, "arguments": form(arguments)} for name, arguments in calls]
            message["tool_calls"] = [
                {"id": "abcdefghi", "type": "function", "function": f} for f in functions
            ]
        return message


template = cache(Template)


@pytest.mark.parametrize("name", NAMES)
def test_detection(name):
    family = detect_family((TEMPLATES / f"{name}.jinja").read_text())
    assert (family and family.name) == expected_family(name)


@pytest.mark.parametrize(("model", "expected"), [(SMOLLM2, None), (SMOLLM3, "hermes")])
def test_detection_of_hub_models(model, expected):
    family = detect_family(load(model)[0].chat_template)
    assert (family and family.name) == expected


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "qwen3_instruct_2507", "deepseekv3_v3", "llama3_1"]
)
def test_a_template_with_no_sign_of_reasoning_gets_none(name):
    assert template(name).family.reasoning is None


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", OURS)
@examples(6)
@given(generated.prose, st.just("") | generated.prose, generated.calls(), st.integers(0, 999))
def test_what_a_template_renders_parses_back(name, reasoning, content, calls, seed):
    subject = template(name)
    if subject.family.name in ("gpt_oss", "llama3_json") and calls:  # One call a turn, with no text.
        content, calls = "", calls[:1]
    if re.match(CALLS_ONLY_BESIDE_NULL, name) and calls:
        content = None
    content = content if calls else content or "So."
    tail, output = subject.reply("Why" + reasoning, content, calls)
    for tokenizer in TOKENIZERS.values():
        run = Run(
            subject.family,
            tokenizer.encode(output, seed),
            tokenizer,
            tail=tail,
            tools=generated.tools_for(calls),
        )
        # Some templates leave out past reasoning.
        assert run.reasoning == ("Why" + reasoning if "Why" in output else "")
        # The newlines that a template puts between text and a call are the model's to write, and stay.
        assert (run.content.rstrip("\n") if calls else run.content) == (content or "")
        assert run.calls == calls


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", OURS)
def test_every_policy_renders(name):
    subject = template(name)
    for effort in EFFORTS:
        try:
            subject.after_question(effort=effort)
        except TemplateError as error:
            pytest.fail(f"{effort}: {error}")
    assert subject.after_question(enabled=False)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("qwen3", Start.UNDECIDED, Start.CLOSED),
        ("qwen3_5_nothink", Start.OPEN, Start.CLOSED),
        ("qwen3_thinking_2507", Start.OPEN, Start.OPEN),
        ("qwen3_coder", Start.CLOSED, Start.CLOSED),
        ("nemotron_3_nano", Start.OPEN, Start.CLOSED),
        ("deepseekv3", Start.OPEN, Start.OPEN),
        ("deepseekv3_v5", Start.OPEN, Start.CLOSED),
        ("deepseekv4_1_flash", Start.OPEN, Start.CLOSED),
        ("glm4moe", Start.UNDECIDED, Start.CLOSED),
        ("glm4_7", Start.OPEN, Start.CLOSED),
        ("glm5_3", Start.OPEN, Start.OPEN),
        ("gemma4_v10", Start.UNDECIDED, Start.CLOSED),
        ("gptoss", Start.UNDECIDED, Start.UNDECIDED),
        ("mistral_medium_3_5", Start.UNDECIDED, Start.UNDECIDED),
        ("laguna", Start.OPEN, Start.CLOSED),
        ("olmo3_think", Start.OPEN, Start.OPEN),
    ],
)
def test_the_switch_reaches_the_prompt_and_the_prompt_the_parser(name, on, off):
    assert (template(name).start(True), template(name).start(False)) == (on, off)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "glm4_7", "gemma4", "mistral_medium_3_5"])
def test_past_calls_are_written_as_the_template_writes_them(name):
    calls = [("tide", {"at": [1, 2], "port": "Brést"}), ("moon", {"days": 2})]
    _, output = template(name).reply("", "", calls)
    assert template(name).family.write_calls([(*call, None) for call in calls]) in output
