"""What must hold for exact histories under every real template, in every protocol."""

import random

import pytest

from tests.prompt.samples import ALL_TEMPLATES
from tests.rollouts.tool_loops import TOOLS, TemplateModel, run_loop
from tests.support.agents import AGENTS, ChatAgent
from tests.support.replay import say
from tests.support.templates import template_path


@pytest.mark.sampled(28)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_each_prompt_is_the_last_with_its_reply_and_then_what_the_template_writes(name, tmp_path):
    model, rng = TemplateModel(template_path(name).read_text(), tmp_path), random.Random(name)
    with model.serve() as server:
        for agent in AGENTS:
            run_loop(model, server, agent(server, TOOLS), rng)
        run_loop(model, server, rng.choice(AGENTS)(server), rng, turns=3)


HARMONY_ANSWER = "<|channel|>final<|message|>Yes."
LLAMA_CALL = '{"name": "tune", "parameters": {"gain": 1}}'
LLAMA_RESULT = '<|start_header_id|>ipython<|end_header_id|>\n\n"R0"<|eot_id|>'
TAUGHT_CALL = '<tool_call>\n{"name": "tune", "arguments": {"gain": 1}}\n</tool_call>'


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("name", "reply", "bridge"),
    [
        ("harmony", f"{HARMONY_ANSWER}<|return|>", "<|start|>user<|message|>And?<|end|><|start|>assistant"),
        ("harmony", HARMONY_ANSWER, "<|end|><|start|>user<|message|>And?<|end|><|start|>assistant"),
        ("llama3_1", f"{LLAMA_CALL}</s>", LLAMA_RESULT),
        (
            "llama3_1",
            f"{LLAMA_CALL}; {LLAMA_CALL}<|eot_id|>",
            LLAMA_RESULT + LLAMA_RESULT.replace("R0", "R1"),
        ),
        ("glm4moe", "\nYes.<|observation|>", "<|user|>\nAnd?<|assistant|>"),
        ("glm4moe", "\nYes.<|user|>", "\nAnd?<|assistant|>"),
        ("cohere2", "Yes.", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER_TOKEN|>And?"),
        ("gemma", TAUGHT_CALL, "<end_of_turn>\n<start_of_turn>user\n<tool_response>\nR0\n"),
    ],
)
def test_a_turn_is_closed_once_however_the_model_ends_it(name, reply, bridge, tmp_path):
    """A reply without a stop token is cut by its limit. Llama's template takes one call at a time."""
    model = TemplateModel(template_path(name).read_text(), tmp_path)
    ids = model.oddly_split(reply, random.Random(0))
    with model.serve() as server:
        agent = ChatAgent(server, TOOLS)
        agent.say("Well?")
        sequence = agent.prompt() + ids
        server.core.stub.queued.append(say(ids=ids))
        agent.ask(max_tokens=len(ids))
        agent.answer({call_id: f"R{at}" for at, call_id in enumerate(agent.call_ids)})
        if not agent.call_ids:
            agent.say("And?")
        prompt = agent.prompt()
        assert prompt[: len(sequence)] == sequence
        assert agent.decode(prompt[len(sequence) :]).startswith(bridge)
