"""The operator's logits processors as a front-end sees them: which are loaded, and a request's choice."""

import json
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

if TYPE_CHECKING:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.core_client import AsyncMPClient

# Names the specs in the engine's `additional_config`, and a request's choice in its `extra_args`.
PROCESSORS_KEY = "prefrontal_processors"
LOGITS_HOOK = "app.engine.plugins.logits.logits_hook:LogitsHook"
EXTENSION = "app.engine.plugins.logits.logits_editor.WorkerExtension"

# The names of a request's processors, each with its arguments as JSON.
Chosen = Mapping[str, str]


class Processors:
    """The logits processors that --logits-processor names."""

    def __init__(self, specs: Sequence[str] = ()) -> None:
        """Load each of `specs`. Raises `ValueError`, in one line, for one that can't be loaded."""
        from app.processors import load_processors  # It brings PyTorch along.

        self._specs = list(specs)
        self._loaded = load_processors(specs)

    @property
    def names(self) -> list[str]:
        return list(self._loaded)

    def configure(self, args: "AsyncEngineArgs") -> None:
        """Have every worker load the logits hook. Thinking limits need this too."""
        others = [other for other in args.logits_processors or () if other != LOGITS_HOOK]
        # Masks need a patch that the hook's module makes. Each process that unpickles the class imports that.
        hook = resolve_name(LOGITS_HOOK) if args.return_sampling_mask else LOGITS_HOOK
        args.logits_processors = [*others, hook]
        if self._specs:
            args.additional_config = {**args.additional_config, PROCESSORS_KEY: self._specs}
        # vLLM has room for one extension, and the operator's own comes first.
        args.worker_extension_cls = args.worker_extension_cls or EXTENSION

    def choose(self, choices: Sequence[Any]) -> Chosen:
        """Check a client's `[{"name": ..., "args": {...}}]`. Raises ValueError naming the cause."""
        chosen: dict[str, str] = {}
        for choice in choices:
            if not isinstance(choice, Mapping) or "name" not in choice or set(choice) - {"name", "args"}:
                raise ValueError('Each logits processor must be {"name": ..., "args": {...}}.')
            name, args = choice["name"], choice.get("args")
            if name not in self.names:
                raise ValueError(f"Unknown logits processor {name!r:.80}. Loaded: {', '.join(self.names)}.")
            if name in chosen:
                raise ValueError(f"The logits processor {name} is chosen twice.")
            chosen[name] = self._checked(name, json.dumps({} if args is None else args))
        return chosen

    def _checked(self, name: str, arguments: str) -> str:
        try:
            self._loaded[name].arguments.model_validate_json(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(["args", *map(str, first["loc"])])
            raise ValueError(f"Logits processor {name}: {field:.80}: {first['msg']}") from None
        return arguments

    @staticmethod
    def attach(
        params: "SamplingParams", chosen: Chosen, request_id: str, failure_token: int, drawn_seed: int = 0
    ) -> None:
        """Add the chosen processors to a sequence's parameters.

        A worker can tell the scheduler nothing but tokens, so a failure is a stop on `failure_token`, which
        must be among the parameters' stop tokens. Processors get `drawn_seed` if the parameters have no seed.
        """
        if not chosen:
            return
        seed = (drawn_seed if params.seed is None else params.seed) % 2**63
        choice = [request_id, seed, failure_token, dict(chosen)]
        params.extra_args = {**(params.extra_args or {}), PROCESSORS_KEY: choice}

    async def take_seconds(self, client: "AsyncMPClient") -> dict[str, float]:
        """The time spent in each processor since this was last asked, by any front-end."""
        if client.vllm_config.parallel_config.worker_extension_cls != EXTENSION:
            return {}
        # `collective_rpc_async` would drop the replies of all data-parallel engines but the first.
        engines = await client.call_utility_all_async("collective_rpc", "take_processor_seconds")
        # An engine's ranks work side by side, so the slowest counts.
        return {
            name: sum(max((rank or {}).get(name, 0.0) for rank in ranks) for ranks in engines)
            for name in self._loaded
        }


def processor_failed(output: "EngineCoreOutput", failure_token: int) -> bool:
    """Whether a processor's failure ended the sequence. Valid only for a request that chose a processor."""
    return output.finish_reason is not None and failure_token in output.new_token_ids[-1:]


def spare_token(pieces: Sequence[bytes], vocab_size: int) -> int:
    """The token that a reply needs least: padding, a byte that UTF-8 never uses, or a control character."""
    if vocab_size > len(pieces):
        return vocab_size - 1
    usable = pieces[:vocab_size]
    for byte in (0xFF, 0xFE, 0xC0, 0xC1, *range(1, 9)):
        if bytes([byte]) in usable:
            return usable.index(bytes([byte]))
    raise ValueError("The vocabulary has no spare token with which to report a processor's failure.")
