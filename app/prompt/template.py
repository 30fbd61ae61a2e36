"""A Jinja chat template, compiled once."""

import secrets
from collections.abc import Iterator, Mapping

from jinja2 import TemplateSyntaxError, meta, nodes

from app.prompt.sandbox import Sandbox
from app.prompt.types import Json, PromptError, Rendering

_SANDBOX = Sandbox()
GLOBALS = frozenset(_SANDBOX.globals)
_TAIL_MARK = f"\0{secrets.token_hex(12)}"


class ChatTemplate:
    writes_ids = False

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            tree = _SANDBOX.parse(source)
            self.erased = tuple(dict.fromkeys(_erased_strings(tree)))
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._marked = _mark_generation_prompt(tree)
            self._template = _SANDBOX.from_string(tree)
        except TemplateSyntaxError as error:
            message = f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            raise PromptError(message, "chat_template") from None
        self._constants = {**_SANDBOX.globals, **special_tokens}
        # Jinja would otherwise walk a chain of maps to copy the globals for every render.
        self._template.globals = {}

    def render(self, messages: list[Json], variables: Json) -> Rendering:
        context = self._template.new_context(
            {**self._constants, **variables, "messages": messages}, shared=True
        )
        text = "".join(self._template.root_render_func(context))
        if not self._marked:
            return Rendering(text)
        history, _, tail = text.rpartition(_TAIL_MARK)
        return Rendering(history + tail, tail)


def _mark_generation_prompt(tree: nodes.Template) -> bool:
    """Have the template print a mark before its closing `if add_generation_prompt`, if it has one."""
    for position in reversed(range(len(tree.body))):
        statement = tree.body[position]
        names = {name.name for name in statement.find_all(nodes.Name)}
        if isinstance(statement, nodes.For) or statement.find(nodes.For):
            break
        if isinstance(statement, nodes.If) and "add_generation_prompt" in names:
            tree.body.insert(
                position, nodes.Output([nodes.TemplateData(_TAIL_MARK)], lineno=statement.lineno)
            )
            tree.set_environment(_SANDBOX)
            return True
    return False


def _erased_strings(tree: nodes.Template) -> Iterator[str]:
    """Each `x` of a `replace(x, "")`: taking it out of a message joins the text on its two sides."""
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        match node:
            case (
                nodes.Call(node=nodes.Getattr(attr="replace"), args=args)
                | nodes.Filter(name="replace", args=args)
            ):
                match args:
                    case [nodes.Const(value=str(erased)), nodes.Const(value=""), *_] if erased:
                        yield erased
