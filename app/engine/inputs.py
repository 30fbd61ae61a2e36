"""Turns an order into engine requests, and refuses whatever would bring the engine down."""

import copy
import itertools
import secrets
from collections.abc import Sequence
from operator import attrgetter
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

_numbers = attrgetter(*_DEFAULTED, "ignore_eos", "logprobs", "prompt_logprobs")
_lists = attrgetter("stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words")
_NO_LISTS = _lists(Sampling())
_MOST_REMEMBERED = 256


class Inputs:
    """Safe to use from any thread."""

    def __init__(self, config: VllmConfig, checkpoint: Checkpoint, pieces: Sequence[bytes]) -> None:
        self._processor = InputProcessor(config, checkpoint.renderer)
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._scores_prompts = not config.cache_config.kv_sharing_fast_prefill
        # Several front-ends share the engine's namespace of ids, and a repeated id is fatal.
        self._ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._longest: int = config.model_config.max_model_len
        self._remembered: dict[tuple[Any, ...], EngineCoreRequest] = {}
        self.failure_token = -1

    def requests(self, order: Order) -> list[EngineCoreRequest]:
        tokens = np.frombuffer(order.prompt, np.int32)
        self._check_prompt(tokens)
        chosen = self._choose_processors(order.sampling) if order.sampling.logits_processors else {}
        model = self._model_request(order, chosen)
        return [
            msgspec.structs.replace(
                model,
                request_id=next(self._ids),
                prompt_token_ids=tokens,
                sampling_params=self._own_params(model.sampling_params, order, index, chosen),
                arrival_time=order.arrival,
                cache_salt=order.cache_salt,
                priority=order.sampling.priority,
                trace_headers=order.trace_headers,
            )
            for index in range(order.n)
        ]

    def _check_prompt(self, tokens: Any) -> None:
        """vLLM's own checks of a prompt take a pass in Python over its tokens."""
        if not 0 < len(tokens) < self._longest or tokens[tokens.argmax()] >= self._checkpoint.vocab_size:
            raise Refusal(
                "The prompt is empty, too long, or has a token that the model lacks.", param="prompt"
            )

    def _model_request(self, order: Order, chosen: Chosen) -> EngineCoreRequest:
        """What vLLM makes of the sampling values. Clients repeat theirs, so plain ones are remembered."""
        sampling = order.sampling
        if order.grammar or chosen or _lists(sampling) != _NO_LISTS or sampling.min_tokens:
            return self._process(order, chosen)
        key = _numbers(sampling)
        if (model := self._remembered.get(key)) is None:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            model = self._remembered[key] = self._process(order, chosen)
        return model

    def _process(self, order: Order, chosen: Chosen) -> EngineCoreRequest:
        try:
            params = self._params(order, chosen)
            model = self._processor.process_inputs("", tokens_input([0]), params, ("generate",))
            if order.grammar:
                annotate(model, order.grammar)
            _check_decodable(model.sampling_params)
        except (VLLMValidationError, ValueError, msgspec.ValidationError) as error:
            message = str(error.args[0]) if error.args else str(error)
            raise Refusal(message[:500], param=getattr(error, "parameter", None)) from None
        return model

    def _own_params(self, shared: SamplingParams, order: Order, index: int, chosen: Chosen) -> SamplingParams:
        params, seed = copy.copy(shared), order.sampling.seed
        params.max_tokens = order.max_tokens
        params.seed = None if seed is None or seed == -1 else child_seed(seed, index)
        if order.thinking_limit:
            limit_thinking(params, order.thinking_limit)
        if index:
            # The first choice scores the prompt for all, and the others can use the prefix cache.
            params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
            Processors.attach(params, chosen, f"{order.request_id}/{index}", self.failure_token)
        return params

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
            if self.failure_token < 0:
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
