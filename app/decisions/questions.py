"""A request for decisions in terms that no protocol owns, and each question as the model reads it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from app.decisions.labels import Label, Labeller
from app.errors import ApiError
from app.prompt import Conversation, MediaPart, Message, Part, TextPart


class Option(NamedTuple):
    """A choice's value or a level's name."""

    value: str | bool
    description: str = ""


@dataclass(frozen=True, slots=True)
class Question:
    """One question. The options of a predicate are true and false, and those of a score are in order."""

    kind: Literal["predicate", "choice", "score"]
    instructions: Sequence[Part]
    options: Sequence[Option]
    # Its place in the request.
    param: str

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, MediaPart) for part in self.instructions)


@dataclass(slots=True, kw_only=True)
class DecisionTask:
    """Questions about one input, as plain data."""

    # It may have no messages.
    input: Conversation
    questions: Sequence[Question]
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    # In the form of `Task.adjusted`.
    adjusted: dict[str, object] = field(default_factory=dict)

    @property
    def has_media(self) -> bool:
        return self.input.has_media or any(question.has_media for question in self.questions)


def asking(given: Conversation, question: Question, labeller: Labeller) -> tuple[Conversation, list[Label]]:
    """The input with the question after it, and each option's label. Raises a 400 if labels are too few.

    The question joins a last message of the user's, so the prompts of a request differ only in their ends.
    """
    labels, answering = _labelled(question, labeller)
    first, *others = question.instructions
    opening = [first] if isinstance(first, MediaPart) else []
    parts = [*opening, TextPart("Question:" if opening else f"Question: {first.text}"), *others]
    parts.append(TextPart(answering))
    messages = list(given.messages)
    if messages and messages[-1].role == "user":
        content = messages.pop().content or ""
        parts = [*([TextPart(content)] if isinstance(content, str) else content), TextPart(""), *parts]
    messages.append(Message("user", parts))
    return replace(given, messages=messages, has_media=given.has_media or question.has_media), labels


def _labelled(question: Question, labeller: Labeller) -> tuple[list[Label], str]:
    """The labels of a question's options, and the text that lists them and says how to answer."""
    options = question.options
    if question.kind == "predicate" and (labels := labeller.for_truth()):
        return labels, "Answer with one word: Yes if that holds for the input above, or else No."
    labels, noun = None, "number"
    # A level that is called "1" must not have the label 0.
    if question.kind == "score" and not any(str(option.value)[:1].isdigit() for option in options):
        labels = labeller.for_levels(len(options))
    if labels is None:
        labels = labeller.for_options(len(options))
        noun = "letter" if labels and labels[-1].text.isupper() and len(labels[-1].text) == 1 else "code"
    if len(labels) < len(options):
        message = f"This model's tokenizer has labels for {labeller.max_options} options"
        raise ApiError(f"{message}, and {question.param} has {len(options)}.", param=question.param)
    lines = [f"{label.text}. {_shown(option)}" for label, option in zip(labels, options, strict=True)]
    return labels, "\n".join(
        ["Options:", *lines, f"Answer with the {noun} of the best option, and nothing else."]
    )


def _shown(option: Option) -> str:
    """An option on one line. A text is quoted where it could pass for another option, or for a boolean."""
    value, description = option
    if isinstance(value, bool) or value in ("", "true", "false") or not _is_plain(value):
        value = json.dumps(value, ensure_ascii=False)
    if not description:
        return value
    return (
        f"{value}: {description if _is_plain(description) else json.dumps(description, ensure_ascii=False)}"
    )


def _is_plain(text: str) -> bool:
    return text.isprintable() and text == text.strip() and not text.startswith('"')
