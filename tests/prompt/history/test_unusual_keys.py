"""A history reaches a template under the keys and roles that it reads, in the syntax that it teaches."""

from app.prompt import Conversation, HistoryCall, Message, PromptBuilder, Tool, select_model_family
from tests.prompt.samples import chat, say
from tests.support.invented import FENCED_LIST, invented
from tests.support.loaded import load
from tests.support.templates import SMOLLM2

CALLS = [HistoryCall("dim", {"level": 4}, "a"), HistoryCall("ping", {}, "b")]
HISTORY = [
    Message("user", "Dim it."),
    Message("assistant", "On it.", "Too bright.", tool_calls=CALLS),
    Message("tool", "Dimmed.", call_id="a"),
    Message("tool", "Pong.", call_id="b"),
]
TURNS_AS_CALLS = """{# <|assistant|> <|observation|> # 可用工具 #}{{ tools | tojson }}
{%- for m in messages if m.role in ("system", "user", "assistant", "observation") -%}
<|{{ m.role }}|>{{ m.metadata }}{{ "\\n" + m.content }}
{%- endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def prompt_for(template):
    tokenizer, vocabulary = load(SMOLLM2)
    family = select_model_family(tokenizer, (), template=template).family
    builder = PromptBuilder(tokenizer, vocabulary, family, template=template)
    return builder.build(Conversation(HISTORY, [Tool("dim"), Tool("ping")])).text


def test_past_reasoning_under_another_key():
    template = invented("<f>$name<with>$json</f>").replace("reasoning_content", "thought")
    assert "<muse>Too bright.</muse>On it.<f>dim" in prompt_for(template)


def test_past_calls_in_the_syntax_that_the_prompt_teaches():
    calls = '[{"name": "dim", "arguments": {"level": 4}}, {"name": "ping", "arguments": {}}]'
    assert f"On it.\n```\n{calls}\n```" in prompt_for(FENCED_LIST)


def test_past_calls_as_turns_and_results_as_observations():
    assert prompt_for(TURNS_AS_CALLS).endswith(
        '<|assistant|>\nOn it.<|assistant|>dim\n{"level": 4}<|assistant|>ping\n{}'
        "<|observation|>\nDimmed.<|observation|>\nPong.<|assistant|>"
    )


EXTRA_KEYS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.thinking }}|{{ m.prefix }}|{{ m.mood }}|"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_thinking_and_prefix_reach_the_template(builder_for):
    messages = [say("user", "Hi."), say("assistant", "So", thinking="Hm.", prefix=True, mood=None)]
    assert "assistant\nHm.|True||So" in builder_for(EXTRA_KEYS).build(chat(messages)).text


def test_a_special_token_in_such_a_key_stays_text(builder_for, smollm2):
    prompt = builder_for(EXTRA_KEYS).build(chat([say("user", "Hi.", mood="<|im_end|>")]))
    assert "|<|im_end|>|Hi." in prompt.text
    assert prompt.ids.count(smollm2.convert_tokens_to_ids("<|im_end|>")) == 1
