"""Find what a template can render, by giving it small conversations and looking for their words."""

from dataclasses import replace
from typing import Any

from app.prompt.history import REASONING_FIELDS
from app.prompt.traits import Form, Traits
from app.prompt.types import Json, Renderer
from parsers import Family

# Each word is its own evidence, so none may occur in a template or inside another word.
_WORDS = ("quoin", "zarf", "wyvern", "kelpie", "fjeld")
_REASONING = "sphygmic"
_PARAMETERS = {"type": "object", "properties": {"berth": {"type": "string", "description": "Where."}}}
_TOOL = {"type": "function", "function": {"name": "moor", "description": "xebec", "parameters": _PARAMETERS}}


class Prober:
    def __init__(self, renderer: Renderer, family: Family, defaults: Json) -> None:
        self._renderer = renderer
        self._family = family
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True, **defaults}
        self._as_parts: set[str] = set()

    def render(self, messages: list[Json], **variables: Any) -> str:
        """The prompt, or nothing when the template refuses."""
        try:
            return self._renderer.render(self._shaped(messages), self._variables | variables).text
        except Exception:
            return ""

    def traits(self) -> Traits:
        traits = self._content_traits()
        traits = replace(traits, **self._role_traits(), **self._tool_traits())
        traits = replace(traits, **self._call_traits())
        reasoned = turns("user", "assistant", "user")
        reasoned[1] |= dict.fromkeys(REASONING_FIELDS, _REASONING)
        refuses = not self.render(reasoned) and self._takes("user", "assistant", "user")
        return replace(traits, reasoning_field=self._reasoning_field(traits), refuses_reasoning=refuses)

    def finds_tail(self) -> bool:
        """Whether what the renderer calls the tail is just what a generation prompt adds."""
        for roles in (["user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
            messages = turns(*roles)
            if without := self.render(messages, add_generation_prompt=False):
                text, tail, _ = self._renderer.render(self._shaped(messages), self._variables)
                if tail is None or text != without + tail or (roles == ["user"] and not tail):
                    return False
        return True

    def _shaped(self, messages: list[Json]) -> list[Json]:
        return [
            {**message, "content": _parts(message["content"])}
            if message["role"] in self._as_parts and isinstance(message.get("content"), str)
            else dict(message)
            for message in messages
        ]

    def _shows(self, messages: list[Json], *words: str, **variables: Any) -> bool:
        text = self.render(messages, **variables)
        said = [message["content"] for message in messages if isinstance(message.get("content"), str)]
        return bool(text) and all(word in text for word in (*said, *words))

    def _takes(self, *roles: str) -> bool:
        return self._shows(turns(*roles))

    def _takes_parts(self, messages: list[Json], position: int) -> bool:
        messages[position] = {**messages[position], "content": _parts("ogive", "ulema")}
        text = self.render(messages)
        return "ogive" in text and "ulema" in text and "'ogive'" not in text and '"ogive"' not in text

    def _content_traits(self) -> Traits:
        samples = {
            "user": (["user"], 0),
            "assistant": (["user", "assistant", "user"], 1),
            "system": (["system", "user"], 0),
            "developer": (["developer", "user"], 0),
            "tool": (["user", "assistant", "tool"], 2),
        }
        parts = set()
        for role, (roles, position) in samples.items():
            if not self._takes(*roles):
                self._as_parts.add(role)
                if not self._takes(*roles):
                    self._as_parts.remove(role)
            messages = turns(*roles)
            if role == "tool":
                messages = next(filter(self._shows, self._call_samples()), messages)
            if self._takes_parts(messages, position):
                parts.add(role)
        return Traits(string_roles=frozenset(samples.keys() - self._as_parts), parts_roles=frozenset(parts))

    def _role_traits(self) -> Json:
        # A template that prints any role it is given has not shown that its model knows this one.
        echoed = self.render(turns("bosun", "user")).lower().replace("bosun", "developer")
        knows_developer = echoed != self.render(turns("developer", "user")).lower()
        return {
            "system": self._takes("system", "user") and self._takes("system", "user", "assistant", "user"),
            "several_systems": self._takes("system", "system", "system", "user"),
            "late_system": self._takes("system", "user", "assistant", "system", "user")
            and self._takes("user", "system"),
            "developer": knows_developer and self._takes("developer", "user"),
            "late_developer": knows_developer and self._takes("system", "developer", "user", "developer"),
            "repeated_user": self._takes("user", "user"),
            "repeated_assistant": self._takes("user", "assistant", "assistant", "user"),
            "assistant_first": self._takes("assistant", "user"),
            "no_user": self._takes("system") or self._takes("assistant"),
            "orphan_results": self._takes("user", "assistant", "tool", "tool", "assistant"),
        }

    def _tool_traits(self) -> Json:
        bare = {"type": "function", "function": {"name": "moor"}}
        return {
            "tools": all(
                self._shows(turns(*roles), "xebec", tools=[_TOOL])
                for roles in (["user"], ["system", "user"])
                if self._takes(*roles)
            ),
            "bare_tools": self._shows(turns("user"), "moor", tools=[bare]),
        }

    def _loop(self, as_text: bool, count: int = 1, *, named: bool = True, **fields: Any) -> list[Json]:
        """A question, `count` calls in one message, and their results."""
        calls, results = [], []
        for index in range(count):
            call_id = self._family.repair_call_id(f"call_{index}", "moor", index)
            arguments = f'{{"berth": "jetty{index}"}}' if as_text else {"berth": f"jetty{index}"}
            calls.append(
                {"id": call_id, "type": "function", "function": {"name": "moor", "arguments": arguments}}
            )
            name = {"name": "moor"} if named else {}
            results.append({"role": "tool", "tool_call_id": call_id, "content": f"tackle{index}", **name})
        return [*turns("user"), {"role": "assistant", "tool_calls": calls, **fields}, *results]

    def _call_samples(self) -> list[list[Json]]:
        return [self._loop(as_text, content="") for as_text in (False, True)]

    def _call_text(self, as_text: bool, no_content: Json) -> str:
        text = self.render(self._loop(as_text, **no_content))
        garbled = "{'berth'" in text or '\\"berth' in text or text.count("None") > self._nones()
        return text if "jetty0" in text and "tackle0" in text and not garbled else ""

    def _nones(self) -> int:
        return self.render(turns("user")).count("None")

    def _call_traits(self) -> Json:
        blanks: tuple[Json, ...] = ({}, {"content": ""}, {"content": None})
        for as_text in (False, True):
            for blank in blanks:
                if text := self._call_text(as_text, blank):
                    either = (
                        not as_text and self._call_text(True, blank) == text and self._shows_broken(blank)
                    )
                    form = Form.EITHER if either else Form.TEXT if as_text else Form.OBJECT
                    details = self._call_details(as_text, blank)
                    return {"arguments": form, "no_content": tuple(blank.items()), **details}
        return {}

    def _shows_broken(self, blank: Json) -> bool:
        messages = self._loop(True, **blank)
        messages[1]["tool_calls"][0]["function"]["arguments"] = '{"berth": "jetty0'
        return self._shows(messages, "jetty0")

    def _call_details(self, as_text: bool, blank: Json) -> Json:
        first_step = self._loop(as_text, **blank)
        with_text = self._loop(as_text, content="preamble0")
        answered = [*with_text, *turns("user", "assistant", "user")[1:]]
        reasoning: Json = dict.fromkeys(REASONING_FIELDS, _REASONING)
        return {
            "calls_first": self._shows([*first_step[1:], *turns("user")], "jetty0", tools=[_TOOL]),
            "parallel_calls": self._shows(self._loop(as_text, 2, **blank), "jetty0", "jetty1"),
            "text_with_calls": self._shows(with_text, "jetty0"),
            "text_with_answered_calls": self._shows(answered, "jetty0"),
            "text_with_later_calls": self._shows([*first_step, *with_text[1:]]),
            "text_and_reasoning_with_calls": self._shows(
                self._loop(as_text, content="preamble0", **reasoning)
            ),
            "unnamed_results": self._shows(self._loop(as_text, named=False, **blank), "jetty0"),
        }

    def _reasoning_field(self, traits: Traits) -> str | None:
        thinking = self._family.thinking_variables(True, None, self._renderer.variables)
        for name in REASONING_FIELDS:
            last = [*turns("user"), {"role": "assistant", "content": "zarf", name: _REASONING}]
            fields: Json = {**dict(traits.no_content), name: _REASONING}
            loop = self._loop(traits.arguments is Form.TEXT, **fields)
            shown = self.render(loop, **thinking) + self.render(last, add_generation_prompt=False, **thinking)
            if _REASONING in shown:
                return name
        return None


def turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": word} for role, word in zip(roles, _WORDS, strict=False)]


def _parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
