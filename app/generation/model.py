"""The served model as a front-end holds it: vocabulary, family and template. Built once."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from app.engine.logits import ThinkingLimit
from app.errors import Refusal
from app.prompt import PromptBuilder, load_template
from app.settings import Settings
from logprobs import Speller
from parsers import Parser, Start, Vocabulary, choose_family, detect_family, get_family

if TYPE_CHECKING:
    from app.engine.checkpoint import Checkpoint


class Model:
    def __init__(self, checkpoint: "Checkpoint", settings: Settings) -> None:
        tokenizer = checkpoint.tokenizer
        self.checkpoint = checkpoint
        self.name = checkpoint.names[0]
        self.created = int(time.time())
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.speller = Speller(self.vocabulary.pieces)
        self.longest_piece = max(map(len, self.vocabulary.pieces))

        template = load_template(tokenizer, settings.chat_template)
        renderer = None if template else checkpoint.code_renderer(self.vocabulary)
        detected = detect_family(template, checkpoint.architectures)
        self.family = choose_family(detected, settings.reasoning_parser, settings.tool_call_parser)
        self.raw_family = get_family("plain")
        self.warnings = []
        if self.family is self.raw_family:
            self.warnings.append(
                "The chat template shows no known format for reasoning or tool calls, so replies are plain "
                "content. If the model has one, name it with --reasoning-parser and --tool-call-parser."
            )
        self.prompts = PromptBuilder(
            tokenizer,
            self.vocabulary,
            self.family,
            template=template,
            renderer=renderer,
            trust_control_tokens=settings.trust_control_tokens,
            default_kwargs=settings.default_chat_template_kwargs,
        )
        self._markers = {has_tools: self._read_markers(has_tools) for has_tools in (False, True)}
        # The first parser of each kind compiles its tables, which no request should wait for.
        for family, tools in ((self.raw_family, None), (self.family, None), (self.family, {"tool": {}})):
            Parser(family, self.vocabulary, tools=tools)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.checkpoint.names:
            message = f"The model {name[:200]!r} is not served here. This server has {self.name!r}."
            raise Refusal(message, param="model", code="model_not_found", status=404)

    def check_tokens(self, tokens: list[int], param: str) -> None:
        size = self.checkpoint.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise Refusal(f"Token ids must be from 0 to {size - 1}.", param=param)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.speller.piece, tokens)).decode(errors="replace")

    def thinking_limit(
        self, start: Start, has_tools: bool, budget: int | None, answer_at: int | None
    ) -> ThinkingLimit | None:
        """`answer_at` is the position in the output by which the answer must have begun."""
        markers = self._markers[has_tools]
        if markers is None or start is Start.CLOSED or (budget is None and answer_at is None):
            return None
        return replace(
            markers,
            starts_open=start is Start.OPEN,
            budget=budget,
            close_by=None if answer_at is None else answer_at - len(markers.closer),
        )

    def _read_markers(self, has_tools: bool) -> ThinkingLimit | None:
        if (reasoning := self.family.reasoning) is None:
            return None
        other_ends = (*reasoning.answer_openers, *(reasoning.call_openers if has_tools else ()))
        texts = (reasoning.opener, reasoning.closer, *other_ends)
        opener, closer, *call_openers = (self.prompts.encode(text, False) for text in texts)
        # Cut off in the middle of a line, SmolLM3 invents a user's turn. After a newline it answers.
        newline = self.prompts.encode("\n", False)[-1:]
        return ThinkingLimit(opener, closer, call_openers, starts_open=False, lead_in=newline)
