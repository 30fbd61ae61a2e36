"""The report of `prefrontal inspect`: how a model's format is read, from its tokenizer and config alone."""

import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from app.errors import StartupError
from app.prompt import CodeRenderer, Conversation, PromptBuilder, PromptError, load_template
from app.prompt.thinking import EFFORTS
from parsers import Family, Parser, Start, Vocabulary, choose_family, detect_family

_QUESTION = {"role": "user", "content": "When is high tide in Brest?"}
_REASONING = "The tide table will say."
_ARGUMENTS = {"port": "Brest", "days": 2}
_PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": _SCHEMA}}]
_UNFINISHED_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_STARTS = {
    Start.OPEN: "the prompt opens the reasoning",
    Start.CLOSED: "the reply starts with the answer",
    Start.UNDECIDED: "the model may open the reasoning",
}


def inspect_model(
    model: str,
    *,
    chat_template: str | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> str:
    options = {"trust_remote_code": trust_remote_code, "revision": revision}
    try:
        tokenizer, architectures, template, renderer, vocabulary = _load(model, chat_template, options)
        detected = detect_family(template, architectures)
        family = choose_family(detected, reasoning_parser, tool_call_parser)
        builder = PromptBuilder(tokenizer, vocabulary, family, template=template, renderer=renderer)
        rows = [("Model", model), ("Family", _family(family, detected))]
        if template or renderer:
            origin = (
                "--chat-template" if chat_template else "the model's template" if template else "vLLM's code"
            )
            rows += [("Prompts", f"written by {origin}"), *_Findings(builder, family, vocabulary).rows()]
        else:
            rows.append(
                ("Prompts", "no chat template: give one with --chat-template, or use /v1/completions")
            )
    except (PromptError, LookupError) as error:
        raise StartupError(str(error)) from error
    return "\n".join(f"{label:<13}{text}" for label, text in rows)


def _load(
    model: str, override: str | None, options: dict[str, Any]
) -> tuple[Any, list[str], str | None, CodeRenderer | None, Vocabulary]:
    try:
        config, _ = PreTrainedConfig.get_config_dict(model, **options)
        tokenizer = AutoTokenizer.from_pretrained(model, **options)
        if template := load_template(tokenizer, override):
            vocabulary = Vocabulary.from_tokenizer(tokenizer)
            return tokenizer, config.get("architectures") or [], template, None, vocabulary

        # Importing vLLM takes seconds, and only a model without a template needs it.
        from app.engine.renderers import code_renderer, load_renderer

        loaded = load_renderer(model, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Can't load the tokenizer of {model!r}: {reason}") from error
    vocabulary = Vocabulary.from_tokenizer(loaded.tokenizer)
    return (
        loaded.tokenizer,
        loaded.model_config.architectures,
        None,
        code_renderer(loaded, vocabulary),
        vocabulary,
    )


def _family(family: Family, detected: Family | None) -> str:
    if family is detected:
        return f"{family.name} (detected)"
    if detected or family.has_calls or family.reasoning:
        return f"{family.name} (from flags; detected: {detected.name if detected else 'none'})"
    return (
        "none detected: replies are plain content, unless --reasoning-parser or --tool-call-parser is given"
    )


def _listed(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    for position, line in enumerate(lines):
        yield "" if position else label, line


class _Findings:
    def __init__(self, builder: PromptBuilder, family: Family, vocabulary: Vocabulary) -> None:
        self._builder = builder
        self._family = family
        self._vocabulary = vocabulary

    def rows(self) -> Iterator[tuple[str, str]]:
        yield from _listed("Thinking", self._thinking())
        yield from _listed("Efforts", self._efforts())
        yield from _listed("Repairs", self._repairs() or ["none: the template renders every kind of history"])
        yield "Sample call", self._round_trip()

    def _thinking(self) -> list[str]:
        asked = Conversation([_QUESTION])
        default, on, off = (self._builder.build(asked, thinking=choice) for choice in (None, True, False))
        starts = [
            _STARTS[Parser(self._family, self._vocabulary, prompt_tail=prompt.tail).start]
            for prompt in (on, off)
        ]
        if on.text == off.text:
            return [f"no switch; {starts[0]}" if self._family.reasoning else "none"]
        usual = {on.text: "on", off.text: "off"}.get(default.text, "the model's choice")
        return [
            f"default: {usual}",
            f"on: {self._variables(True) or 'no variable'}; {starts[0]}",
            f"off: {self._variables(False) or 'no variable'}; {starts[1]}",
        ]

    def _variables(self, thinking: bool, effort: str | None = None) -> str:
        variables = self._builder.thinking_variables(thinking, effort)
        return ", ".join(f"{name}={json.dumps(value)}" for name, value in variables.items())

    def _efforts(self) -> list[str]:
        if not self._builder.reads_effort:
            return ["none of its own: an effort becomes a token budget" if self._family.reasoning else "none"]
        groups: dict[str, list[str]] = {}
        for effort in EFFORTS:
            groups.setdefault(self._variables(True, effort), []).append(effort)
        return [f"{', '.join(efforts)}: {variables}" for variables, efforts in groups.items()]

    def _repairs(self) -> list[str]:
        traits = self._builder.traits
        no_calls = traits.arguments is None
        keeps_text = traits.text_with_answered_calls and traits.text_with_later_calls
        alternates = not (traits.repeated_user and traits.repeated_assistant)
        repairs = {
            "system messages: joined to the first user message": not traits.system,
            "late system messages: moved to the front": traits.system and not traits.late_system,
            "several system messages: joined": traits.system and not traits.several_systems,
            "developer messages: sent as system messages": not traits.developer,
            "content as parts: joined into text": "user" not in traits.parts_roles,
            "two turns of one role: joined": alternates,
            "no user message to start with: an empty one is added": not (
                traits.assistant_first and traits.no_user
            ),
            "tools: described in the system message": not traits.tools,
            "past calls: written into the assistant's text": no_calls,
            "parallel past calls: split into one a turn": not (no_calls or traits.parallel_calls),
            "text beside past calls: given a turn of its own": not (no_calls or keeps_text),
            "tool results with no call shown: sent as user messages": not traits.orphan_results,
            "past reasoning: not rendered": bool(self._family.reasoning) and traits.reasoning_field is None,
        }
        return [repair for repair, needed in repairs.items() if needed]

    def _round_trip(self) -> str:
        if not self._family.has_calls:
            return "not tried: no call format is known"
        try:
            tail, output = self._sample_output()
        except PromptError as error:
            return f"FAILS: {error.message}"
        parser = Parser(self._family, self._vocabulary, prompt_tail=tail, tools={"tide": _SCHEMA})
        calls = parser.parse(self._builder.encode(output, add_special_tokens=False)).calls
        if [(call.name, _decoded(call.arguments)) for call in calls] == [("tide", _ARGUMENTS)]:
            return f"survives template and parser: tide({json.dumps(_ARGUMENTS)})"
        found = ", ".join(f"{call.name}({call.arguments})" for call in calls) or "no call"
        return f"FAILS: the parser found {found} in {output!r}"

    def _sample_output(self) -> tuple[str, str]:
        """A past turn with a call, cut where the model would have begun to write it."""
        call = {"type": "function", "function": {"name": "tide", "arguments": _ARGUMENTS}}
        turn = {"role": "assistant", "reasoning_content": _REASONING, "tool_calls": [call]}
        asked = self._builder.build(Conversation([_QUESTION], _TOOLS), thinking=True)
        answered = Conversation([_QUESTION, turn], _TOOLS, add_generation_prompt=False)
        whole = self._builder.build(answered, thinking=True).text
        # Both are cut after the question, as some templates move the tools about when a turn follows.
        prompt, reply = (text.rpartition(_QUESTION["content"])[2] for text in (asked.text, whole))
        shared = commonprefix([prompt, reply])  # noqa: RUF071
        if shared != prompt:
            shared = _UNFINISHED_MARKER.sub("", shared)
        return shared, reply[len(shared) :]


def _decoded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
