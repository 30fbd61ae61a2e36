"""The report of `prefrontal inspect`: how a model's format is read, from its tokenizer and config alone."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedConfig
from transformers.utils import has_file

from app.errors import StartupError, one_line
from app.prompt import (
    CodeRenderer,
    Conversation,
    HistoryCall,
    Message,
    Prompt,
    PromptBuilder,
    PromptError,
    Tool,
    load_template,
    select_model_family,
)
from parsers import Family, Parser, Start, Vocabulary
from parsers.derivation.declaration import declaration
from parsers.derivation.selection import DERIVED, CallSupport, Selection
from parsers.family import EFFORTS

_LABEL_WIDTH = 13
# How the architectures begin for which vLLM may write prompts with code, though they have a template.
_MAY_HAVE_CODE = ("DeepseekV32", "DeepseekV4", "Ergo", "Inkling", "KimiK3", "Qwen4")

# The sample conversation. Each text differs from the others, so that it can be found in a prompt.
_SYSTEM_TEXT = "Give times in UTC."
_QUESTION_TEXT = "When is high tide in Brest?"
_QUESTION = Message("user", _QUESTION_TEXT)
_REASONING = "The almanac will say."
_RESULT = "High at noon."
_DESCRIPTION = "Reads the almanac."
_ARGUMENTS = {"port": "Brest", "days": 2}
_PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
_TOOLS = [Tool("tide", _DESCRIPTION, _SCHEMA)]

# The beginning of a marker such as `<think>` or `[THINK]`, at the end of a text.
_UNFINISHED_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_STARTS = {
    Start.OPEN: "the prompt opens the reasoning",
    Start.CLOSED: "the reply starts with the answer",
    Start.UNDECIDED: "the model may open the reasoning",
}
_CALLS: dict[CallSupport, list[str]] = {
    CallSupport.KNOWN: [],
    CallSupport.TAUGHT: ["calls: the template has no place for tools, so the prompt teaches a syntax"],
    CallSupport.UNREAD: ["calls: no family reads them back, so they stay plain content"],
}


class _ModelFiles(NamedTuple):
    """What the report needs of a model: its tokenizer, and the template or code that writes its prompts."""

    tokenizer: Any
    vocabulary: Vocabulary
    architectures: list[str]
    template: str | None = None
    renderer: CodeRenderer | None = None


def inspect_model(
    model: str,
    *,
    chat_template: str | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> str:
    """The report on a model, as text. The arguments are the flags of `prefrontal serve` of those names."""
    if os.path.isdir(model) and not os.listdir(model):
        raise StartupError(f"The folder {model} is empty. Name the one that has the model's tokenizer.")
    options = {"trust_remote_code": trust_remote_code, "revision": revision}
    try:
        files = _load(model, chat_template, options)
        selection = select_model_family(
            files.tokenizer,
            files.architectures,
            template=files.template,
            renderer=files.renderer,
            reasoning_parser=reasoning_parser,
            tool_call_parser=tool_call_parser,
        )
        family = selection.family
        builder = PromptBuilder(
            files.tokenizer, files.vocabulary, family, template=files.template, renderer=files.renderer
        )
        rows = [
            ("Model", model),
            *_listed("Family", _family(selection)),
            ("Prompts", _prompt_source(files, chat_template)),
        ]
        if files.template or files.renderer:
            rows += _TemplateReport(builder, family, files.vocabulary).rows()
    except (PromptError, LookupError) as error:
        raise StartupError(str(error)) from error
    lines = [label.ljust(_LABEL_WIDTH) + text for label, text in rows]
    return "\n".join(lines + _declaration(selection))


def _load(model: str, override: str | None, options: dict[str, Any]) -> _ModelFiles:
    try:
        if files := _load_without_vllm(model, override, options):
            return files

        from app.engine.client.checkpoint import load_renderer
        from app.engine.client.code_renderers import code_renderer

        loaded = load_renderer(model, **options)
    except (OSError, ValueError) as error:
        raise StartupError(f"Can't load the tokenizer of {model!r}: {one_line(error)}") from error
    tokenizer, architectures = loaded.tokenizer, loaded.model_config.architectures
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    if renderer := code_renderer(loaded, vocabulary):
        return _ModelFiles(tokenizer, vocabulary, architectures, renderer=renderer)
    return _ModelFiles(tokenizer, vocabulary, architectures, load_template(tokenizer, override))


def _load_without_vllm(model: str, override: str | None, options: dict[str, Any]) -> _ModelFiles | None:
    """The files of a model whose prompts a template writes. Importing vLLM takes seconds."""
    config, _ = PreTrainedConfig.get_config_dict(model, **options)
    architectures = config.get("architectures") or []
    if any(name.startswith(_MAY_HAVE_CODE) for name in architectures):
        return None
    if has_file(model, "params.json", revision=options["revision"]):  # Mistral's format.
        return None
    tokenizer = AutoTokenizer.from_pretrained(model, **options)
    if template := load_template(tokenizer, override, config.get("model_type")):
        return _ModelFiles(tokenizer, Vocabulary.from_tokenizer(tokenizer), architectures, template)
    return None


def _prompt_source(files: _ModelFiles, override: str | None) -> str:
    if files.renderer:
        return "written by vLLM's code"
    if not files.template:
        return "no chat template: give one with --chat-template, or use /v1/completions"
    if override:
        return "written by --chat-template"
    if files.template == load_template(files.tokenizer, None, "gpt_oss"):
        return "written as the Harmony library writes them"
    return "written by the model's template"


def _family(selection: Selection) -> list[str]:
    """Lines on which family reads the model, and how it was chosen."""
    found = selection.found
    origin = "derived from the template" if found and found.name == DERIVED else "detected"
    if selection.is_overridden:
        line = f"{selection.family.name} (from flags; detected: {found.name if found else 'none'})"
    elif found:
        line = f"{found.name} ({origin})"
    else:
        line = "none detected: name one with --reasoning-parser or --tool-call-parser"
    if selection.call_instructions:
        quoted = [f"  {text}" for text in selection.call_instructions.splitlines()]
        return [
            line,
            "calls: the template writes none, so they are read as its prompt teaches them:",
            *quoted,
        ]
    if selection.is_unchecked:
        return [line, "calls: the template shows none, so the family's syntax is used unchecked"]
    return [line, *_CALLS[selection.calls]]


def _declaration(selection: Selection) -> list[str]:
    """A derived family as Python source. It has no indent, so that it can be copied into a file."""
    if selection.found is None or selection.found.name != DERIVED:
        return []
    family = replace(
        selection.found, header=selection.family.header, reasoning_key=selection.family.reasoning_key
    )
    return ["", "# The derived family, as a declaration to start from.", declaration(family)]


def _listed(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Rows of which only the first has the label."""
    for line in lines:
        yield label, line
        label = ""


class _TemplateReport:
    """The report's rows on what the template does, found by rendering sample conversations."""

    def __init__(self, builder: PromptBuilder, family: Family, vocabulary: Vocabulary) -> None:
        self._builder = builder
        self._family = family
        self._vocabulary = vocabulary

    def rows(self) -> Iterator[tuple[str, str]]:
        yield from _listed("Thinking", self._thinking())
        yield from _listed("Efforts", self._efforts())
        yield from _listed("Repairs", self._repairs() or ["none: the template renders every kind of history"])
        yield from _listed("Prefix cache", prefix_lines(self._builder))
        yield "Sample call", self._round_trip()

    def _thinking(self) -> list[str]:
        asked = Conversation([_QUESTION])
        try:
            self._builder.build(asked)
        except PromptError:  # A template that is only for requests with tools.
            asked = Conversation([_QUESTION], _TOOLS)
        default, on, off = (self._builder.build(asked, thinking=choice) for choice in (None, True, False))
        if on.text == off.text:
            if not self._family.reasoning:
                return ["none"]
            return [f"no switch; {self._start(on.tail)}"]
        usual = {on.text: "on", off.text: "off"}.get(default.text, "the model's choice")
        return [
            f"default: {usual}",
            f"on: {self._variables(thinking=True) or 'no variable'}; {self._start(on.tail)}",
            f"off: {self._variables(thinking=False) or 'no variable'}; {self._start(off.tail)}",
        ]

    def _start(self, tail: str) -> str:
        return _STARTS[Parser(self._family, self._vocabulary, prompt_tail=tail).start]

    def _variables(self, *, thinking: bool, effort: str | None = None) -> str:
        variables = self._builder.thinking_variables(thinking, effort)
        return ", ".join(f"{name}={json.dumps(value)}" for name, value in variables.items())

    def _efforts(self) -> list[str]:
        if not self._builder.reads_effort:
            if not self._family.reasoning:
                return ["none"]
            return ["none of its own: an effort becomes a token budget"]
        groups: dict[str, list[str]] = {}
        for effort in EFFORTS:
            groups.setdefault(self._variables(thinking=True, effort=effort), []).append(effort)
        return [f"{', '.join(efforts)}: {variables}" for variables, efforts in groups.items()]

    def _repairs(self) -> list[str]:
        capabilities = self._builder.capabilities
        no_calls = capabilities.arguments is None
        keeps_text = capabilities.text_with_answered_calls and capabilities.text_with_later_calls
        alternates = not (capabilities.repeated_user and capabilities.repeated_assistant)
        needs_user = not (capabilities.assistant_first and capabilities.no_user)
        repairs = {
            "system messages: joined to the first user message": not capabilities.system,
            "late system messages: sent as notes, in their place": capabilities.system
            and not capabilities.late_system,
            "the system message: joined to the last question": capabilities.system
            and not capabilities.system_in_steps,
            "several system messages: joined": capabilities.system and not capabilities.several_systems,
            "developer messages: sent as system messages": not capabilities.developer,
            "content as parts: joined into text": "user" not in capabilities.parts_roles,
            "two turns of one role: joined": alternates,
            "no user message to start with: an empty one is added": needs_user,
            "tools: described in the system message": not capabilities.tools,
            "schemas: what it would skip goes into descriptions": capabilities.tools
            and self._builder.fits_tools,
            "markers quoted in a message: kept from cutting it": bool(self._builder.cut_markers),
            "past calls: written into the assistant's text": no_calls,
            "parallel past calls: split into one a turn": not (no_calls or capabilities.parallel_calls),
            "text beside past calls: given a turn of its own": not (no_calls or keeps_text),
            "tool results with no call shown: sent as user messages": not capabilities.orphan_results,
            "past reasoning: not rendered": bool(self._family.reasoning)
            and capabilities.reasoning_field is None,
        }
        return [repair for repair, needed in repairs.items() if needed]

    def _round_trip(self) -> str:
        """Whether the parser reads back a call as the template writes it."""
        if not self._family.has_calls:
            return "not tried: no call format is known"
        try:
            tail, output = self._sample_output()
        except PromptError as error:
            return f"FAILS: {error.message}"
        parser = Parser(self._family, self._vocabulary, prompt_tail=tail, tools={"tide": _SCHEMA})
        calls = parser.parse(self._builder.encode_markup(output)).calls
        if [(call.name, _decoded(call.arguments)) for call in calls] == [("tide", _ARGUMENTS)]:
            return f"survives template and parser: tide({json.dumps(_ARGUMENTS)})"
        found = ", ".join(f"{call.name}({call.arguments})" for call in calls) or "no call"
        return f"FAILS: the parser found {found} in {output!r}"

    def _sample_output(self) -> tuple[str, str]:
        """A past turn with a call, cut where the model would have begun to write it."""
        turn = Message("assistant", None, _REASONING, tool_calls=[HistoryCall("tide", _ARGUMENTS)])
        asked = self._builder.build(Conversation([_QUESTION], _TOOLS), thinking=True)
        answered = Conversation([_QUESTION, turn], _TOOLS, add_generation_prompt=False)
        whole = self._builder.build(answered, thinking=True).text
        # Both are cut after the question, as some templates move the tools about when a turn follows.
        prompt, reply = (text.rpartition(_QUESTION_TEXT)[2] for text in (asked.text, whole))
        shared = commonprefix([prompt, reply])  # noqa: RUF071
        if shared != prompt:
            shared = _UNFINISHED_MARKER.sub("", shared)
        return shared, reply[len(shared) :]


def _decoded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def prefix_lines(builder: PromptBuilder) -> list[str]:
    """Whether each prompt extends the last, as the prefix cache needs: in a tool loop, and at a new turn."""
    asked = [Message("system", _SYSTEM_TEXT), _QUESTION]
    one_step = [*asked, *_step("call_1")]
    two_steps = [*one_step, *_step("call_2")]
    next_turn = [
        *two_steps,
        Message("assistant", "At twelve.", _REASONING),
        Message("user", "And low tide?"),
    ]
    try:
        first, second, third, fourth = (
            builder.build(Conversation(messages, _TOOLS))
            for messages in (asked, one_step, two_steps, next_turn)
        )
    except PromptError as error:
        return [f"not tried: {error.message}"]
    in_loop = _difference(first, second) or _difference(second, third)
    return [f"tool loop: {_extension(in_loop)}", f"new user turn: {_extension(_difference(third, fourth))}"]


def _step(call_id: str) -> list[Message]:
    call = HistoryCall("tide", _ARGUMENTS, call_id)
    return [Message("assistant", None, _REASONING, [call]), Message("tool", _RESULT, call_id=call_id)]


def _extension(difference: str | None) -> str:
    if difference:
        return f"doesn't extend the last prompt: {difference}"
    return "extends the last prompt"


def _difference(earlier: Prompt, later: Prompt) -> str | None:
    """Why the later prompt doesn't begin with the earlier one. None if it does."""
    shared = commonprefix([earlier.text, later.text])  # noqa: RUF071
    rewritten = earlier.text.removeprefix(shared)
    if not rewritten:
        return None
    if _QUESTION_TEXT not in rewritten and _RESULT not in rewritten:
        return f"only its ending {rewritten!r} differs in a past turn"
    for text, name in ((_DESCRIPTION, "the tools"), (_SYSTEM_TEXT, "the system message")):
        if text in rewritten and later.text.find(text) > later.text.find(_QUESTION_TEXT):
            return f"the template moves {name}"
    if later.text.count(_REASONING) < earlier.text.count(_REASONING):
        return "the template drops past reasoning"
    return f"the template rewrites it from {rewritten[:40]!r}"
