"""Hands a request's grammar to the engine. Importing this module imports neither vLLM nor PyTorch."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from app.errors import StartupError

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

# What a sealed token is spelled as to xgrammar. It isn't UTF-8, so no character matches it. Free text
# takes any bytes, and keeps sealed tokens out by excluding the first.
SEAL = b"\x1a\xff"


@dataclass(frozen=True)
class Grammar:
    """Rules in xgrammar's EBNF for the whole output, reasoning included.

    A sealed token matches only where a rule gives its id, never as text. The `markers` are sealed,
    and with `seals_special` all special tokens are.
    """

    rules: str
    markers: tuple[int, ...] = ()
    seals_special: bool = True

    def dumps(self) -> str:
        return f"# {json.dumps([self.markers, self.seals_special])}\n{self.rules}"

    @classmethod
    def loads(cls, text: str) -> Self:
        comment, _, rules = text.partition("\n")
        markers, seals_special = json.loads(comment.removeprefix("#"))
        return cls(rules, tuple(markers), seals_special)


def configure(args: Any) -> None:
    """Settle the engine's arguments, before its configuration is made from them."""
    config = args.structured_outputs_config
    if config.backend not in ("auto", "xgrammar"):
        raise StartupError(f"Structured output needs the xgrammar backend, not {config.backend}.")
    config.backend = "xgrammar"
    # The one setting with which vLLM imports a module into the process that runs grammars.
    args.reasoning_parser_plugin = "app.engine.grammar_backend"


def constrain(params: "SamplingParams", grammar: Grammar) -> None:
    from vllm.sampling_params import StructuredOutputsParams

    params.structured_outputs = StructuredOutputsParams(grammar=grammar.dumps())


def annotate(request: "EngineCoreRequest", grammar: Grammar) -> None:
    # Otherwise a reasoning parser that vLLM picks by itself, as for gpt-oss, would hold the grammar back.
    request.reasoning_ended = True
