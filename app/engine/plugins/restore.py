"""Lets a sequence go on in a new engine, by making it look as if the scheduler had preempted it.

A preempted request has lost its KV cache and its slot in the workers, and has kept only its prompt, its
parameters and its output. Workers rebuild the rest from those three: noise follows the seed and the position,
penalties are counted again, and `min_tokens`, bad words, thinking limits and processors read the output.
Appending the output to the prompt would get most of these wrong.

A grammar's state outlasts a preemption in the scheduler, so `grammar_backend` brings a new one up to date.
"""

from vllm.v1.request import Request

from app.engine.engine_request import OUTPUT_KEY


def restore_output(request: Request) -> None:
    """Give a resumed request its output so far. This runs in the engine's input thread, on every request."""
    extra_args = request.sampling_params and request.sampling_params.extra_args  # None when it is pooled.
    if not extra_args or OUTPUT_KEY not in extra_args:
        return
    # It is taken out, since vLLM logs a request's parameters when a step fails.
    request.append_output_token_ids(extra_args.pop(OUTPUT_KEY))
    # Otherwise a hit in the prefix cache that reaches past the prompt fails an assertion in the scheduler.
    request.num_preemptions = 1
    # The prefill was reported with the sequence's first token.
    request.prefill_stats = None
