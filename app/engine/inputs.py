"""Turns an order into engine requests, and refuses whatever would bring the engine down."""

import copy
import itertools
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from app.engine.checkpoint import Checkpoint
from app.engine.grammar import annotate, constrain
from app.engine.logits import Chosen, Processors, limit_thinking, spare_token
from app.engine.orders import Order, Sampling
from app.errors import Refusal

# The sizes of the tables in vLLM's sampler, which raises inside a step when one overflows.
MAX_LISTED_TOKENS = 1024
MAX_STOP_TOKENS = 128

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)
_LOWEST_TEMPERATURE = 0.01


class _Processor(InputProcessor):
    def _validate_model_input(self, prompt_input: Any, prompt_type: str) -> None:
        """vLLM's checks of a text prompt, without a pass in Python over each of its tokens."""
        tokens = np.frombuffer(prompt_input["prompt_token_ids"], np.uint32)  # So negative ids are too large.
        self._validate_prompt_len(len(tokens), prompt_type)
        self.renderer.validate_token_ids([int(tokens[tokens.argmax()])])


class Inputs:
    """Safe to use from any thread."""

    def __init__(self, config: VllmConfig, checkpoint: Checkpoint, pieces: Sequence[bytes]) -> None:
        self._processor = _Processor(config, checkpoint.renderer)
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._scores_prompts = not config.cache_config.kv_sharing_fast_prefill
        # Several front-ends share the engine's namespace of ids, and a repeated id is fatal.
        self._ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self.failure_token = -1

    def requests(self, order: Order) -> list[EngineCoreRequest]:
        try:
            chosen = self._choose_processors(order.sampling)
            first = self._processor.process_inputs(
                "",
                tokens_input(order.prompt, cache_salt=order.cache_salt),
                self._params(order, chosen),
                ("generate",),
                arrival_time=order.arrival,
                trace_headers=order.trace_headers,
                priority=order.sampling.priority,
            )
            if order.grammar:
                annotate(first, order.grammar)
            _check_decodable(first.sampling_params)
        except (VLLMValidationError, ValueError, msgspec.ValidationError) as error:
            message = str(error.args[0]) if error.args else str(error)
            raise Refusal(message[:500], param=getattr(error, "parameter", None)) from None
        first.prompt_token_ids = np.frombuffer(order.prompt, np.int32)
        return [self._child(first, index, order, chosen) for index in range(order.n)]

    def _child(self, first: EngineCoreRequest, index: int, order: Order, chosen: Chosen) -> EngineCoreRequest:
        params = first.sampling_params
        if index:
            params = copy.copy(params)
            params.seed = None if params.seed is None else child_seed(params.seed, index)
            # The first choice scores the prompt for all, and the others can use the prefix cache.
            params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
            Processors.attach(params, chosen, f"{order.request_id}/{index}", self.failure_token)
        return msgspec.structs.replace(first, request_id=next(self._ids), sampling_params=params)

    def _params(self, order: Order, chosen: Chosen) -> SamplingParams:
        sampling = order.sampling
        self._check(sampling)
        params = SamplingParams(
            **self._with_defaults(sampling),
            seed=sampling.seed,
            max_tokens=order.max_tokens,
            min_tokens=min(sampling.min_tokens, order.max_tokens),
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=sampling.stop_token_ids,
            logit_bias=sampling.logit_bias or None,
            allowed_token_ids=sampling.allowed_token_ids,
            bad_words=sampling.bad_words,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
            detokenize=False,
            skip_clone=True,
        )
        if order.thinking_limit:
            limit_thinking(params, order.thinking_limit)
        if order.grammar:
            constrain(params, order.grammar)
        Processors.attach(params, chosen, order.request_id, self.failure_token)
        return params

    def _with_defaults(self, sampling: Sampling) -> dict[str, Any]:
        defaults, values = self._checkpoint.defaults, {}
        for name in _DEFAULTED:
            value = getattr(sampling, name)
            if value is not None or (value := defaults.get(name)) is not None:
                values[name] = int(value) if name == "top_k" else float(value)
        if 0 < values.get("temperature", 0) < _LOWEST_TEMPERATURE:
            values["temperature"] = _LOWEST_TEMPERATURE
        if values.get("top_k", 0) >= self._checkpoint.vocab_size:
            values["top_k"] = 0
        if values.get("top_p") == 0:  # OpenAI allows it, and it leaves the likeliest token alone.
            values.update(top_p=1.0, top_k=1)
        return values

    def _check(self, sampling: Sampling) -> None:
        for name in ("logit_bias", "allowed_token_ids"):
            if len(getattr(sampling, name) or ()) > MAX_LISTED_TOKENS:
                raise Refusal(f"{name} takes at most {MAX_LISTED_TOKENS} tokens.", param=name)
        if sampling.prompt_logprobs is not None and not self._scores_prompts:
            raise Refusal("Prompts can't be scored under --kv-sharing-fast-prefill.", param="prompt_logprobs")

    def _choose_processors(self, sampling: Sampling) -> Chosen:
        try:
            if sampling.logits_processors and self.failure_token < 0:
                self.failure_token = spare_token(self._pieces, self._checkpoint.vocab_size)
            return self._checkpoint.processors.choose(sampling.logits_processors)
        except ValueError as error:
            raise Refusal(str(error), param="logits_processors") from None


def child_seed(seed: int, index: int) -> int:
    """`seed + index`, kept within 64 signed bits and off -1, which the engine reads as no seed."""
    shifted = seed + index + (seed < -1 <= seed + index)
    return (shifted + 2**63) % 2**64 - 2**63


def _check_decodable(params: SamplingParams) -> None:
    """A request that the engine can't decode kills its input thread, silently."""
    if len(params.all_stop_token_ids) > MAX_STOP_TOKENS:
        message = f"stop_token_ids and the model's own end tokens must be at most {MAX_STOP_TOKENS} in all."
        raise Refusal(message, param="stop_token_ids")
    # Plain numbers were typed and checked on the way in. Containers are tried as the engine will try them.
    if params.logit_bias or params.allowed_token_ids or params.bad_words or params.structured_outputs:
        MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(params))
