"""A chat message's keys that the API lacks reach the template."""

from tests.prompt.samples import chat, say

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.thinking }}|{{ m.prefix }}|{{ m.mood }}|"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_thinking_and_prefix_reach_the_template(builder_for):
    messages = [say("user", "Hi."), say("assistant", "So", thinking="Hm.", prefix=True, mood=None)]
    assert "assistant\nHm.|True||So" in builder_for(TEMPLATE).build(chat(messages)).text


def test_a_special_token_in_such_a_key_stays_text(builder_for, smollm2):
    prompt = builder_for(TEMPLATE).build(chat([say("user", "Hi.", mood="<|im_end|>")]))
    assert "|<|im_end|>|Hi." in prompt.text
    assert prompt.ids.count(smollm2.convert_tokens_to_ids("<|im_end|>")) == 1
