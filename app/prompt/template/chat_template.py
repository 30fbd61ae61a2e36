"""Load, compile and run a model's chat template, or run its own code for prompts in the template's place.

A template is parsed once. Its syntax tree tells which strings it searches for or erases, and is changed
before it is compiled: loops count their steps, and a mark shows where the generation prompt begins.
"""

import copy
import inspect
import json
import secrets
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jinja2 import TemplateSyntaxError, meta, nodes

from app.decoding import normalize_text
from app.json_types import JsonObject
from app.prompt.prompt_limits import PromptError, count_step, current_limiter
from app.prompt.template.jinja_sandbox import SANDBOX
from parsers import get_family
from parsers.derivation.sample_turns import Template
from parsers.derivation.selection import Selection, family_of

# From this many messages on, a code renderer's calls count as steps.
_MANY_MESSAGES = 2048
# Random, so that no client can type it.
_TAIL_MARK = f"\0{secrets.token_hex(12)}"
# The methods by which a template looks for a string.
_SEARCHES = frozenset({"split", "rsplit", "partition", "rpartition", "find", "rfind", "index", "rindex"})
_HARMONY_TEMPLATE = Path(__file__).with_name("harmony.jinja")
# Their `apply_chat_template` only runs the template: transformers' own, and vLLM's wrapper for threads.
_PLAIN_TOKENIZER_MODULES = ("transformers.tokenization_utils_base", "vllm.tokenizers.hf")
_NOT_VARIABLES = frozenset({"self", "conversation", "documents", "chat_template", "tokenize", "kwargs"})
# Template kwargs can't have these names: Jinja's own, and the arguments of `apply_chat_template`.
RESERVED_KWARGS = frozenset(
    {
        *SANDBOX.globals,
        "self",
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "documents",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    }
)


class Rendering(NamedTuple):
    """A prompt as a renderer wrote it. It has `ids` only from a renderer that tokenizes."""

    text: str
    tail: str | None = None
    """The generation prompt, when the renderer knows where it starts."""
    ids: list[int] | None = None
    item_order: Sequence[int] = ()
    """The numbers of the media items, in the order of their placeholders."""
    call_ids: Set[str] = frozenset()
    """The ids that the history's calls were given."""


class CodeRenderer(Protocol):
    """A model's own code for writing prompts, in place of a chat template."""

    @property
    def family(self) -> str | None:
        """The name of the family that reads its model's output, if one is known."""

    @property
    def variables(self) -> Set[str]:
        """The template kwargs it reads."""

    @property
    def writes_ids(self) -> bool:
        """It tokenizes too, and keeps special tokens in messages as text by itself."""

    def render(self, messages: list[JsonObject], variables: JsonObject) -> tuple[str, list[int] | None]:
        """The text and any ids. `variables` holds the kwargs, `tools` and `add_generation_prompt`.

        A part such as `{"type": "image"}` becomes the placeholder that the model's processor looks for.
        """


class Renderer(Protocol):
    """A code renderer or a compiled template."""

    @property
    def variables(self) -> Set[str]: ...

    @property
    def writes_ids(self) -> bool: ...

    @property
    def erased(self) -> Sequence[str]:
        """Strings that it takes out of messages."""

    @property
    def searched(self) -> Sequence[str]:
        """Strings that it may look for in messages."""

    @property
    def texts(self) -> Sequence[str] | None:
        """All that it has to write or to look for. None if that is not known."""

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering: ...


class CodeAdapter:
    """A `CodeRenderer` as a `Renderer`. It doesn't say where its generation prompt starts."""

    erased = ()
    searched = ()
    texts = None

    def __init__(self, code: CodeRenderer) -> None:
        self._code = code
        self.variables = code.variables
        self.writes_ids = code.writes_ids

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering:
        return _within_limits(partial(self._code.render, messages, variables), len(messages))


def _within_limits(code: Callable[[], tuple[str, list[int] | None]], message_count: int) -> Rendering:
    """Run code that writes a prompt, and that knows nothing of the `RenderLimiter`."""
    limiter, profiler = current_limiter(), sys.getprofile()
    # Its loops count no steps. Its calls can, but that makes it several times slower.
    if limiter and message_count > _MANY_MESSAGES:
        sys.setprofile(count_step)
    try:
        text, ids = code()
    finally:
        sys.setprofile(profiler)
    if limiter and len(text) > limiter.max_output:
        limiter.overflow()
    return Rendering(text, ids=ids)


class ChatTemplate:
    """A compiled Jinja template, as a `Renderer`. Raises `PromptError` if the source is not valid."""

    writes_ids = False

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        try:
            tree = SANDBOX.parse(source)
            self.erased = tuple(dict.fromkeys(_erased_strings(tree)))
            self.searched = tuple(dict.fromkeys(_searched_strings(tree)))
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._marks_tail = _mark_generation_prompt(tree)
            self.texts = tuple(_constant_texts(tree))
            _end_finished_searches(tree)
            _count_steps(tree)
            tree.set_environment(SANDBOX)
            self._template = SANDBOX.from_string(tree)
            # Jinja copies the globals for each rendering, and its own are a ChainMap, which is slow to copy.
            self._template.globals = dict(SANDBOX.globals)
        except TemplateSyntaxError as error:
            message = f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            raise PromptError(message, "chat_template") from None

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering:
        limiter = current_limiter()
        room = limiter.max_output if limiter else sys.maxsize
        pieces = []
        context = self._template.new_context({**self._special_tokens, **variables, "messages": messages})
        for piece in self._template.root_render_func(context):
            pieces.append(piece)
            room -= len(piece)
            if room < 0 and limiter:
                limiter.overflow()
        if not self._marks_tail:
            return Rendering("".join(pieces))
        # The mark is printed by a statement of its own, so it is a piece.
        mark = len(pieces) - 1
        while mark and pieces[mark] != _TAIL_MARK:
            mark -= 1
        del pieces[mark]
        return Rendering("".join(pieces), "".join(pieces[mark:]))


class TokenizerTemplate(ChatTemplate):
    """A template that is run by the tokenizer's own `apply_chat_template`, which may do more than that.

    Kimi K2.5's gives the template its tools as TypeScript. Only the text is taken from it, so escapes work.
    """

    def __init__(self, source: str, tokenizer: Any, method: Callable[..., object]) -> None:
        super().__init__(source, {})
        self._apply = partial(tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        # As in vLLM, it gets the kwargs that it or the template names.
        self.variables |= inspect.signature(method).parameters.keys() - _NOT_VARIABLES

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering:
        if limiter := current_limiter():
            limiter.leave_loop()
        wanted = self.variables | {"tools", "add_generation_prompt"}
        kwargs = {name: value for name, value in variables.items() if name in wanted}

        def apply() -> tuple[str, None]:
            # It may edit them, and the caches hold them.
            return self._apply(**copy.deepcopy({"conversation": messages, **kwargs})), None

        return _within_limits(apply, len(messages))


def load_template(tokenizer: Any, override: str | None, model_type: str | None = None) -> str | None:
    """The source of the model's chat template, if it has one.

    `override` is a path, the template itself, or the name of one of the tokenizer's templates.
    """
    own = getattr(tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {"default": own}
    source: str | None
    if override is None and model_type == "gpt_oss":
        source = _HARMONY_TEMPLATE.read_text(encoding="utf-8")
    elif override is None:
        # The template for tools is the one that shows the model's family.
        source = named.get("tool_use") or named.get("default")
    elif "{{" in override or "{%" in override:
        source = override
    else:
        source = named.get(override) or _read(override)
    if not source:
        return None
    return normalize_text(source)


def check_kwargs(kwargs: Mapping[str, Any], reserved: Set[str]) -> None:
    """Raise `PromptError` if a template kwarg has one of the `reserved` names."""
    for key in kwargs:
        if key in reserved:
            message = f"chat_template_kwargs can't set {key!r}, which belongs to the renderer."
            raise PromptError(message, f"chat_template_kwargs.{key}")


def renderers_for(
    tokenizer: Any, template: str | None, code: CodeRenderer | None, without_tools: str | None = None
) -> list[Renderer]:
    """A model's renderers: the first for requests with tools, the last for others. Most have just one."""
    if code:
        return [CodeAdapter(code)]
    if not template:
        return []
    without_tools = without_tools or _template_without_tools(tokenizer, template)
    sources = dict.fromkeys([template, without_tools or template])
    if method := _own_apply_chat_template(tokenizer):
        return [TokenizerTemplate(source, tokenizer, method) for source in sources]
    named_tokens = json.dumps(getattr(tokenizer, "special_tokens_map", {}), default=str)
    return [_compiled(source, named_tokens) for source in sources]


def select_model_family(
    tokenizer: Any,
    architectures: Sequence[str],
    *,
    template: str | None,
    renderer: CodeRenderer | None = None,
    default_kwargs: Mapping[str, Any] | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> Selection:
    """The family that reads this model's output. Raises `LookupError` for a parser that can't be used."""
    renderers = renderers_for(tokenizer, template, renderer)
    if not renderers:
        return family_of(None, architectures, reasoning_parser, tool_call_parser)
    with_tools = renderers[0]

    def render(messages: list[JsonObject], **variables: Any) -> str:
        return with_tools.render(messages, {"documents": None, **(default_kwargs or {}), **variables}).text

    named_tokens = getattr(tokenizer, "special_tokens_map", {})
    renderable = Template(render, with_tools.variables - named_tokens.keys(), template or "")
    known = get_family(renderer.family) if renderer and renderer.family else None
    return family_of(renderable, architectures, reasoning_parser, tool_call_parser, known=known)


# The choice of a family and the prompts use the same template, and a large one takes a second to compile.
@lru_cache(maxsize=2)
def _compiled(source: str, named_tokens: str) -> ChatTemplate:
    return ChatTemplate(source, json.loads(named_tokens))


def _own_apply_chat_template(tokenizer: Any) -> Callable[..., object] | None:
    """The method with which the tokenizer's class replaces that of transformers, if it has one."""
    classes = (cls for cls in type(tokenizer).__mro__ if cls.__module__ not in _PLAIN_TOKENIZER_MODULES)
    return next(filter(None, (vars(cls).get("apply_chat_template") for cls in classes)), None)


def _template_without_tools(tokenizer: Any, template: str) -> str | None:
    """The default template of a tokenizer that keeps `template` for requests with tools."""
    named = getattr(tokenizer, "chat_template", None)
    if isinstance(named, dict) and "default" in named and template == load_template(tokenizer, None):
        return load_template(tokenizer, "default")
    return None


def _read(path: str) -> str:
    try:
        source = normalize_text(Path(path).expanduser().read_text(encoding="utf-8"))
    except OSError as error:
        raise PromptError(
            f"Can't read the chat template {path!r}: {error.strerror}.", "chat_template"
        ) from None
    except UnicodeDecodeError:
        raise PromptError(f"The chat template {path!r} is not UTF-8 text.", "chat_template") from None
    if not source.strip():
        raise PromptError(f"The chat template {path!r} is empty.", "chat_template")
    return source


def _count_steps(tree: nodes.Template) -> None:
    """Make each round of a loop, and each call of a macro, a step for the `RenderLimiter`."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        # Jinja would run a filter on a constant just once, when it compiles the template.
        count_step = nodes.Filter(nodes.EnvironmentAttribute("sandboxed"), "step", [], [], None, None)
        assert isinstance(node, nodes.For | nodes.Macro)
        node.body.insert(0, nodes.ExprStmt(count_step).set_lineno(node.lineno))


def _constant_texts(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all((nodes.TemplateData, nodes.Const)):
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                yield text


def _mark_generation_prompt(tree: nodes.Template) -> bool:
    """Have the template print a mark before its closing `if add_generation_prompt`, if it has one.

    The search goes back from the end and stops at a loop, which may print messages.
    """
    for position in reversed(range(len(tree.body))):
        statement = tree.body[position]
        if isinstance(statement, nodes.For) or statement.find(nodes.For):
            break
        names = {name.name for name in statement.find_all(nodes.Name)}
        if isinstance(statement, nodes.If) and "add_generation_prompt" in names:
            mark = nodes.Output([nodes.TemplateData(_TAIL_MARK)], lineno=statement.lineno)
            tree.body.insert(position, mark)
            return True
    return False


def _end_finished_searches(tree: nodes.Template) -> None:
    """Add a `break` to each loop that does nothing once a flag is set.

    Plain Jinja has no `break`, so a template that looks for a message's neighbour goes through all the other
    messages under `if not search.found`. A round that does nothing can't clear the flag, so all later rounds
    do nothing either.

    Fast path: with Gemma 4's template, 80 turns take 12 ms, not 23, and 800 turns 114 ms, not 1,200.
    """
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(
                target=nodes.Name(name=counter),
                iter=nodes.Call(node=nodes.Name(name="range")),
                body=[nodes.If() as guard],
                test=None,
                else_=[],
            ):
                changing = (counter, "loop")
                match guard:
                    case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, changing):
                        guard.else_ = [nodes.Break(lineno=guard.lineno)]
                    case nodes.If(test=flag, body=[]) if _is_flag(flag, changing):
                        guard.body = [nodes.Break(lineno=guard.lineno)]


def _is_flag(node: nodes.Node, changing: tuple[str, ...]) -> bool:
    """Whether it is `x.name`, where `x` is none of the `changing` variables."""
    match node:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name not in changing
    return False


def _searched_strings(tree: nodes.Template) -> Iterator[str]:
    """Each `x` of an `x in text` or a `text.split(x)`, also where a variable holds it."""
    values = defaultdict[str, list[nodes.Node]](list)
    sought: list[nodes.Node] = []
    for node in tree.find_all((nodes.Assign, nodes.For, nodes.Call, nodes.Compare)):
        match node:
            case nodes.Assign(target=nodes.Name(name=name) | nodes.NSRef(attr=name), node=value):
                values[name].append(value)
            case nodes.For(
                target=nodes.Name(name=name), iter=nodes.List(items=items) | nodes.Tuple(items=items)
            ):
                values[name] += items
            case nodes.Call(node=nodes.Getattr(attr=method), args=[first, *_]) if method in _SEARCHES:
                sought.append(first)
            case nodes.Compare(expr=first, ops=[nodes.Operand(op="in" | "notin")]):
                sought.append(first)
    for node in sought:
        match node:
            case nodes.Name(name=name) | nodes.Getattr(attr=name):
                yield from _constant_strings(values[name])
            case _:
                yield from _constant_strings([node])


def _constant_strings(expressions: list[nodes.Node]) -> Iterator[str]:
    for expression in expressions:
        with suppress(nodes.Impossible):
            if isinstance(expression, nodes.Expr) and isinstance(value := expression.as_const(), str):
                yield value


def _erased_strings(tree: nodes.Template) -> Iterator[str]:
    """Each `x` of a `replace(x, "")`: taking it out of a message joins the text on its two sides."""
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        match _arguments_of_replace(node):
            case [nodes.Const(value=str(erased)), nodes.Const(value=""), *_] if erased:
                yield erased


def _arguments_of_replace(node: nodes.Node) -> list[nodes.Expr]:
    """The arguments of `text.replace(...)` or `text | replace(...)`. Any other node has none."""
    match node:
        case nodes.Call(node=nodes.Getattr(attr="replace")) | nodes.Filter(name="replace"):
            return node.args
    return []
