"""The calls of custom tools in a chat stream, whose deltas carry bare text in place of JSON."""

from collections.abc import Set

from app.api.openai.free_text import FreeText
from app.generation.choice import Choice
from app.generation.delta import Delta
from parsers import Kind


class CustomCalls:
    def __init__(self, names: Set[str]) -> None:
        self.names = names
        # The index of the choice and of the call, for each call of a custom tool so far.
        self._places: set[tuple[int, int]] = set()
        # By choice: its latest call's index and reader, if that call is one of them.
        self._open: dict[int, tuple[int, FreeText]] = {}

    def owns(self, choice: Choice, delta: Delta) -> bool:
        return (choice.index, delta.call_index) in self._places

    def with_bare_inputs(self, choice: Choice, deltas: list[Delta]) -> list[Delta]:
        """One step's deltas, in which a custom call's arguments have become its input."""
        result: list[Delta] = []
        for delta in deltas:
            if delta.kind is Kind.CALL:
                result += self._close(choice)
                if delta.text in self.names:
                    self._places.add((choice.index, delta.call_index))
                    self._open[choice.index] = (delta.call_index, FreeText())
            elif delta.kind is Kind.ARGUMENTS and choice.index in self._open:
                _, reader = self._open[choice.index]
                delta = Delta(delta.kind, reader.feed(delta.text), delta.call_index, entries=delta.entries)
            if delta.text or delta.entries:
                result.append(delta)
        if choice.finish_reason:
            result += self._close(choice)
        return result

    def _close(self, choice: Choice) -> list[Delta]:
        if choice.index not in self._open:
            return []
        call_index, reader = self._open.pop(choice.index)
        if rest := reader.finish():
            return [Delta(Kind.ARGUMENTS, rest, call_index)]
        return []
