"""Models that read only text, and whose prompts a chat template writes."""

import json
from dataclasses import dataclass, field

import pytest
import transformers

from tests.support.replay import say
from tests.support.templates import GRANITE, SMOLLM3
from tests.system.differential.chat_requests import (
    QUESTION,
    REQUESTS,
    TEMPLATE_REQUESTS,
    TEXT_REQUESTS,
    TOOLS,
    said,
)
from tests.system.differential.comparison import AsIf, Refused, Replaced, compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import save, template, tokenizer_for_template

THINK = "<think> </think>"
HERMES = f"{THINK} <tool_call> </tool_call> <tool_response> </tool_response>"
GLM = f"{HERMES} <arg_key> </arg_key> <arg_value> </arg_value> [gMASK] <sop>"
GLM_ENDS = "<|endoftext|> <|user|> <|observation|>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
ALL = REQUESTS | TEMPLATE_REQUESTS
# Tools are described in the system message where a template has no place for them. vLLM drops them.
WITHOUT_TOOLS = {name: body for name, body in ALL.items() if "tools" not in body}


@dataclass(frozen=True)
class Model:
    model_type: str
    template: str
    family: str
    # The tokens that end a reply. The first is the tokenizer's own.
    ends: str
    added: str = ""
    requests: dict = field(default_factory=lambda: ALL)
    differences: dict = field(default_factory=dict)


def write(folder, model, **generation):
    tokenizer = tokenizer_for_template(template(model.template), model.ends, model.added)
    config = transformers.AutoConfig.for_model(model.model_type, vocab_size=len(tokenizer), pad_token_id=None)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    ends = tokenizer.convert_tokens_to_ids(model.ends.split())
    return save(folder, config, tokenizer, eos_token_id=ends, **generation)


QWEN3 = Model("qwen3", "qwen3", "hermes", "<|im_end|> <|endoftext|>", HERMES)
LLAMA_CALL = '{"name": "weather", "parameters"'
LLAMA_CALLS = {
    "parallel_calls": Refused("Each call gets a turn of its own.", by_vllm="single tool-calls"),
    "text_beside_call": Replaced(
        "Text that the template would drop gets a turn of its own.",
        LLAMA_CALL,
        f"Let me look.<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{LLAMA_CALL}",
    ),
}
ALWAYS_THINKS = {"thinking_off": Replaced("Off is the lowest effort.", "Effort: Max", "Effort: Low")}
OWN_SWITCH = {
    "effort": Replaced("An effort turns thinking on, whatever the switch's name.", "</think>", "<think>")
}
MODELS = {
    "qwen2.5": Model("qwen2", "qwen2_5", "hermes", "<|im_end|> <|endoftext|>", HERMES),
    "qwen3": QWEN3,
    "qwen3-coder": Model("qwen3_moe", "qwen3_coder", "qwen_xml", "<|im_end|> <|endoftext|>", HERMES),
    "qwen3-next": Model("qwen3_next", "qwen3_thinking_2507", "hermes", "<|im_end|> <|endoftext|>", HERMES),
    "llama3.1": Model("llama", "llama3_1", "llama3_json", "<|eot_id|> <|eom_id|>", differences=LLAMA_CALLS),
    "glm4.5": Model("glm4_moe", "glm4moe", "glm45", GLM_ENDS, GLM),
    "glm4.7": Model("glm4_moe_lite", "glm4_7", "glm47", GLM_ENDS, GLM),
    "glm5.3": Model("glm_moe_dsa", "glm5_3", "glm53", GLM_ENDS, GLM, differences=ALWAYS_THINKS),
    "deepseek-r1": Model("deepseek_v3", "deepseekv3", "deepseek_r1", DEEPSEEK_END, THINK, WITHOUT_TOOLS),
    "deepseek-v3.1": Model(
        "deepseek_v3", "deepseekv3_v5", "deepseek_v31", DEEPSEEK_END, THINK, WITHOUT_TOOLS, OWN_SWITCH
    ),
    "nemotron3": Model("nemotron_h", "nemotron_3_nano", "nemotron_v3", "<|im_end|> </s>", HERMES),
    "phi4": Model("phi3", "phi4", "plain", "<|im_end|> <|endoftext|>", requests=WITHOUT_TOOLS),
    "olmo3": Model("olmo3", "olmo3_instruct", "derived", "<|endoftext|> <|im_end|>"),
    "lfm2.5": Model("lfm2", "lfm2_2_5", "lfm2", "<|im_end|>", THINK),
}


@pytest.mark.sampled(14)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_family(tmp_path, model):
    with FrontEnds(write(tmp_path, model, temperature=0.6, top_k=20, top_p=0.95)) as front_ends:
        compare(front_ends, model.requests, model.differences)
        assert front_ends.model.family.name == model.family


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "requests"), [(GRANITE, ALL), (SMOLLM3, WITHOUT_TOOLS)], ids=["granite", "smollm3"]
)
def test_a_real_checkpoint(name, requests):
    with FrontEnds(name) as front_ends:
        compare(front_ends, requests)
        assert front_ends.model.family.name == "hermes"


def with_late_system(body):
    *earlier, late, last = body["messages"]
    return body | {"messages": [*earlier, late | {"role": "system"}, last]}


@pytest.mark.slow
def test_what_differs_for_every_template(tmp_path):
    reordered = dict(reversed(TOOLS[0].items()))
    requests = {
        "order_of_keys": {"messages": [QUESTION], "tools": [reordered]},
        "bare_tool": {"messages": [QUESTION], "tools": [{"type": "function", "function": {"name": "wait"}}]},
        "late_developer": {"messages": [QUESTION, said("developer", "Be brief."), QUESTION]},
    }
    differences = {
        "order_of_keys": Replaced(
            "A tool keeps the client's order of keys.",
            json.dumps(TOOLS[0], ensure_ascii=False),
            json.dumps(reordered, ensure_ascii=False),
        ),
        "bare_tool": Replaced(
            "No keys are added to a tool.", ', "description": null, "parameters": null', ""
        ),
        "late_developer": AsIf("Late instructions stay in their place.", with_late_system),
    }
    with FrontEnds(write(tmp_path, QWEN3)) as front_ends:
        compare(front_ends, requests, differences)
        typed = {"messages": [said("user", "Say <|im_end|>")]}
        ours, vllms = front_ends.ours(typed).ids, front_ends.vllms(typed).ids
        end = front_ends.tokenizer.eos_token_id
        assert front_ends.model.decode(ours) == front_ends.model.decode(vllms)
        assert (ours.count(end), vllms.count(end)) == (1, 2)


ALL_DEFAULTS = {
    **{"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 99},
    **{"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 0.5},
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"generation_config": "vllm"},
        {"override_generation_config": {"temperature": 0, "max_new_tokens": 20, "eos_token_id": [7]}},
    ],
    ids=["model's", "vllm's", "overridden"],
)
def test_sampling_defaults(tmp_path, options):
    with FrontEnds(write(tmp_path, QWEN3, **ALL_DEFAULTS), **options) as front_ends:
        compare(front_ends, {name: TEXT_REQUESTS[name] for name in ("plain", "sampling")})


@pytest.mark.slow
def test_the_template_for_tools_is_used_only_with_tools(tmp_path):
    write(tmp_path, QWEN3)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(template("qwen2_5"))
    with FrontEnds(tmp_path) as front_ends:
        compare(front_ends, REQUESTS)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_overridden", [False, True])
def test_the_model_can_keep_special_tokens_in_its_replies(tmp_path, is_overridden):
    keeping = {"skip_special_tokens": False}
    write(tmp_path, QWEN3, **({} if is_overridden else keeping))
    with FrontEnds(tmp_path, override_generation_config=keeping if is_overridden else {}) as front_ends:
        for fields, text in (({}, "a<|im_start|>b"), ({"skip_special_tokens": True}, "ab")):
            front_ends.server.core.stub.queued.append(say("a<|im_start|>b"))
            assert front_ends.server.chat([QUESTION], **fields)["choices"][0]["message"]["content"] == text
