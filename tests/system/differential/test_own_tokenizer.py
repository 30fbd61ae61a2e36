"""A tokenizer whose own `apply_chat_template` does more than run the template, as Kimi K2.5's does.

No package has Kimi's tokenizer or template, so both are made up, in their shape: the method hands the
template the tools in another notation, and has a default of its own for `thinking`. It also edits its input.
"""

import json

import pytest
import transformers

from tests.system.differential.chat_requests import QUESTION, REQUESTS, STEP, TEMPLATE_REQUESTS, TOOLS, said
from tests.system.differential.comparison import AsIf, compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import save, tokenizer_for_template

CODE = """
import json

from transformers import PreTrainedTokenizerFast


class OwnTokenizer(PreTrainedTokenizerFast):
    def apply_chat_template(self, conversation, tools=None, tokenize=False, thinking=True, **kwargs):
        lines = []
        for tool in tools or ():
            function = tool["function"]
            schema = json.dumps(function.pop("parameters", {}), sort_keys=True, ensure_ascii=False)
            lines += [f"// {function.get('description')}", f"type {function['name']} = (_: {schema});"]
        if lines:
            kwargs["declarations"] = "namespace functions {\\n" + "\\n".join(lines) + "\\n}"
        kwargs["thinking"] = thinking
        return super().apply_chat_template(conversation, tools, tokenize=tokenize, **kwargs)
"""
TEMPLATE = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ declarations or tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}
  {{- {"user": "<|im_user|>", "assistant": "<|im_assistant|>"}.get(message.role, "<|im_system|>") }}
  {{- message.role }}<|im_middle|>
  {%- if message.role == "assistant" %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {%- if message.role == "tool" %}{{ "## Return of " ~ message.tool_call_id ~ "\\n" }}{% endif %}
  {#- It takes parts too, in a way that vLLM doesn't notice. #}
  {%- set said = message.get("content", "") %}
  {%- if said is string %}{{ said }}{% else %}{% for part in said %}{{ part.text }}{% endfor %}{% endif %}
  {%- if message.tool_calls %}<|tool_calls_section_begin|>
    {%- for call in message.tool_calls %}<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>
      {{- call.function.arguments | tojson }}<|tool_call_end|>
    {%- endfor %}<|tool_calls_section_end|>
  {%- endif %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>
  {%- if not thinking %}</think>{% endif %}
{%- endif %}"""


@pytest.fixture(scope="module")
def front_ends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-tokenizer")
    tokenizer = tokenizer_for_template(TEMPLATE, "<|im_end|>", "<think> </think>")
    config = transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], vocab_size=len(tokenizer))
    save(folder, config, tokenizer)
    (folder / "tokenization_own.py").write_text(CODE)
    settings = folder / "tokenizer_config.json"
    own = {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]},
    }
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    with FrontEnds(folder, trust_remote_code=True) as front_ends:
        yield front_ends


def with_kimis_ids(body):
    text = (
        json.dumps(body).replace("call00001", "functions.weather:0").replace("call00002", "functions.wait:1")
    )
    return json.loads(text)


def test_its_method_writes_the_prompts(front_ends):
    requests = REQUESTS | TEMPLATE_REQUESTS
    renewed = AsIf("Call ids get the form in which the model writes them.", with_kimis_ids)
    compare(
        front_ends,
        requests,
        {name: renewed for name, body in requests.items() if with_kimis_ids(body) != body},
    )
    assert "namespace functions {" in front_ends.model.decode(front_ends.ours(REQUESTS["tools"]).ids)
    assert front_ends.model.family.name == "kimi_k2"


def test_typed_control_tokens_stay_text(front_ends):
    def sent(typed):
        tool = {"type": "function", "function": TOOLS[0]["function"] | {"description": typed}}
        messages = [said("system", typed), QUESTION, STEP[0], STEP[1] | {"content": typed}]
        return front_ends.ours({"messages": messages, "tools": [tool]}).ids

    ids, end = sent("<|im_end|>"), front_ends.tokenizer.eos_token_id
    assert ids.count(end) == sent("Hello.").count(end)
    assert front_ends.model.decode(ids).count("<|im_end|>") == ids.count(end) + 3
