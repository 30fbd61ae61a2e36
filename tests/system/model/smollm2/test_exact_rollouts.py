"""A rollout of several turns is one sequence, with the logprobs that a trainer's forward pass gives it."""

import pytest

from tests.support.agents import AGENTS, ChatAgent, ResponsesAgent

pytestmark = pytest.mark.slow

QUESTIONS = ("Name a harbour.", "Make up a word for fog.", "Spell it backwards.", "Use it in a sentence.")


def sampled_turn(agent, seed):
    """The prompt's ids, the reply's, and their logprobs. Some replies are cut, and others end."""
    limit = "max_output_tokens" if isinstance(agent, ResponsesAgent) else "max_tokens"
    fields = {limit: 24, "temperature": 1.1, "seed": seed}
    if not isinstance(agent, ChatAgent):
        agent.ask(**fields)
        return (agent.reply[key] for key in ("prompt_token_ids", "token_ids", "token_logprobs"))
    agent.ask(logprobs=True, **fields)
    (choice,) = agent.reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return agent.reply["prompt_token_ids"], choice["token_ids"], logprobs


@pytest.mark.parametrize("kind", AGENTS)
def test_one_forward_pass_over_the_final_ids_gives_every_logprob(smollm2, reference, kind):
    agent, sequence, by_position = kind(smollm2, return_token_ids=True), [], {}
    for seed, question in enumerate(QUESTIONS, start=10 * AGENTS.index(kind)):
        agent.say(question)
        prompt, ids, logprobs = sampled_turn(agent, seed)
        assert prompt[: len(sequence)] == sequence and agent.adjusted is None
        by_position |= dict(enumerate(logprobs, start=len(prompt)))
        sequence = prompt + ids
    rows = reference.logits(sequence).log_softmax(-1)
    errors = [abs(rows[at - 1, sequence[at]].item() - logprob) for at, logprob in by_position.items()]
    agent.say("Thanks.")
    drifts = agent.prompt(exact_history=False)[: len(sequence)] != sequence
    print(f"{len(errors)} tokens, largest error {max(errors):.1e}; rendered again, it drifts: {drifts}")
    assert max(errors) < 1e-4

    sampling = {"max_tokens": 1, "prompt_logprobs": 0}
    scores = smollm2.post("/inference/v1/generate", token_ids=sequence, sampling_params=sampling)[
        "prompt_logprobs"
    ]
    assert {at: scores[at][str(sequence[at])]["logprob"] for at in by_position} == pytest.approx(
        by_position, abs=1e-4
    )
