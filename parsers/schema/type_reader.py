"""What a JSON Schema says about the types of a value, and of the members and items within it.

A bare `12345` is a number or a string according to the schema, by the rule in `keywords.py`.

A schema is first expanded into a term: `$ref`, `allOf` and a subschema's own keywords must all hold, and of
`anyOf` or `oneOf` one option must. Types are then combined along the term. The term of a member has the same
form, with each subschema replaced by what it says of that member. Nothing is multiplied out, so the work
is linear in the subschemas that are read, and their number has a limit.

The choices of a request share one `Schema`, and read it on the event loop. So whatever grows with the
whole schema, such as finding its anchors or reading a long enum, is done once, and can be done ahead.

Schemas come from clients and may be malformed. A keyword whose value is of the wrong kind says nothing, and
nor does a reference that leads nowhere or in a circle. No schema raises an error.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, islice
from operator import and_, or_
from typing import Any, TypeAlias

from parsers.schema.keywords import (
    MAX_REQUIRED,
    Keywords,
    KeywordSummary,
    TypeConstraint,
    Types,
    choices,
    declares,
    item_schema,
    leading_items,
    list_at,
    member_schemas,
    properties,
)
from parsers.schema.references import REFERENCES, References, Scope

# For one value: how many subschemas are read, and through how many references and unions in a row.
MAX_SUBSCHEMAS = 1024
_MAX_DEPTH = 64
# Work is counted in steps. To read a subschema is one, and so is to look up this many keys.
_KEYS_IN_A_STEP = 32
# A recursive schema has endless members. They are kept until they have taken this many steps.
_MAX_KEPT_STEPS = 2**18
_ANYTHING: Keywords = {}


class TooCostly(Exception):
    """The steps that `Schema.limited` allowed are used up."""


@dataclass(slots=True)
class _Subschema:
    """A subschema's own keywords, without those that bring in other subschemas."""

    keywords: Keywords
    scope: Scope


@dataclass(slots=True)
class _AllOf:
    parts: "list[_Term]"


@dataclass(slots=True)
class _AnyOf:
    parts: "list[_Term]"


_Term: TypeAlias = _Subschema | _AllOf | _AnyOf


class _Document:
    """What the values of one schema share."""

    def __init__(self, root: Any) -> None:
        self.references = References(root)
        self.kept_steps = 0
        # Within `Schema.limited`: the steps that are left, and the values whose steps are counted.
        self.steps_left: int | None = None
        self.counted: dict[tuple[Schema, str | int | None], Schema] = {}
        self._summaries: dict[int, KeywordSummary] = {}

    def summary(self, keywords: Keywords) -> KeywordSummary:
        if id(keywords) not in self._summaries:
            self._summaries[id(keywords)] = KeywordSummary(keywords)
        return self._summaries[id(keywords)]

    def spend(self, steps: int) -> None:
        if self.steps_left is not None:
            self.steps_left -= steps
            if self.steps_left < 0:
                raise TooCostly


class Schema:
    """All that a schema says about one value. Begin with `Schema.of(parameters)`."""

    def __init__(self, term: _Term | None, document: _Document, steps: int) -> None:
        self._term = term
        self._document = document
        self._steps = steps
        # By key or index. All undeclared keys are alike, and stand under None.
        self._inner: dict[str | int | None, Schema] = {}

    @classmethod
    def of(cls, schema: Any, checkpoint: Callable[[], None] | None = None) -> "Schema":
        """The schema of the root value.

        With a `checkpoint`, which is called now and then, the whole schema is indexed at once.
        """
        document = _Document(schema)
        if checkpoint:
            for keywords in document.references.walk():
                checkpoint()
                if len(choices(keywords)) + len(list_at(keywords, "required")) > _KEYS_IN_A_STEP:
                    document.summary(keywords)
        expansion = _Expansion(document.references)
        return cls(expansion.term(schema, scope=None), document, expansion.steps)

    @contextmanager
    def limited(self, steps: int) -> Iterator[None]:
        """Raise `TooCostly` once reading this schema has taken more `steps`.

        A value that was read before counts too, so the outcome doesn't depend on the other choices.
        """
        self._document.steps_left = steps
        try:
            yield
        finally:
            self._document.steps_left = None
            self._document.counted.clear()

    @cached_property
    def types(self) -> Types:
        """The types that the value may have. Where "number" is among them, so is "integer"."""
        if self._term is None:
            # Nothing describes the value, so only a container shows that it is more than text.
            return frozenset({"string", "object", "array"})
        types = _type_constraint(self._term, self._document).types
        # OpenAPI's keyword, which is also written beside a reference.
        if any(keywords.get("nullable") is True for keywords in self._keywords):
            return types | {"null"}
        return types

    def lists(self, text: str) -> bool:
        """Whether `text` is one of the strings that the schema enumerates."""
        return any(text in self._document.summary(keywords).listed_strings for keywords in self._keywords)

    def declares(self, key: str) -> bool:
        """Whether `properties` has the key, in any subschema of this value."""
        self._document.spend(len(self._properties) // _KEYS_IN_A_STEP)
        return any(key in each for each in self._properties)

    @property
    def has_keys(self) -> bool:
        """Whether it declares any key."""
        return bool(self._properties)

    def declared_keys(self) -> Iterator[str]:
        """Yield the keys of all `properties`. A key may come more than once."""
        for each in self._properties:
            self._document.spend(1 + len(each) // _KEYS_IN_A_STEP)
            yield from each

    @cached_property
    def required(self) -> frozenset[str]:
        """The keys that every such object has."""
        if self._term is None:
            return frozenset()
        return frozenset(_required(self._term, self._document))

    def member(self, key: str) -> "Schema":
        """The schema of the member with this key."""

        def select(keywords: Keywords) -> list[Any]:
            return member_schemas(keywords, key)

        return self._within(key if self.declares(key) else None, select)

    def item(self, index: int) -> "Schema":
        """The schema of the item at this index."""
        # All items after the leading ones are alike.
        index = min(index, self._max_leading_items)
        return self._within(index, lambda keywords: [item_schema(keywords, index)])

    @cached_property
    def _keywords(self) -> list[Keywords]:
        if self._term is None:
            return []
        distinct = {id(subschema.keywords): subschema.keywords for subschema in _subschemas(self._term)}
        return list(distinct.values())

    @cached_property
    def _properties(self) -> list[Mapping[str, Any]]:
        return list(filter(None, map(properties, self._keywords)))

    @cached_property
    def _max_leading_items(self) -> int:
        return max((len(leading_items(keywords)) for keywords in self._keywords), default=0)

    def _within(self, place: str | int | None, select: Callable[[Keywords], list[Any]]) -> "Schema":
        """The schema of a value inside this one. `select` gives the options that a subschema has for it."""
        document, term = self._document, self._term
        if term is None:
            return self
        if inner := document.counted.get((self, place)):
            return inner
        if not (inner := self._inner.get(place)):
            expansion = _Expansion(document.references)
            if isinstance(place, str):
                term, _ = _declaring(term, place)
            inner = Schema(expansion.within(term, select), document, expansion.steps)
            if document.kept_steps < _MAX_KEPT_STEPS:
                document.kept_steps += inner._steps
                self._inner[place] = inner
        if document.steps_left is not None:
            document.counted[self, place] = inner
            # To select from this value's subschemas takes a fraction of what it took to read them.
            document.spend(3 + self._steps // 4 + inner._steps)
        return inner


class _Expansion:
    """Makes the term for one value. None is the term that says nothing, and is left out of others."""

    def __init__(self, references: References) -> None:
        self._references = references
        self._left = MAX_SUBSCHEMAS
        self._required_keys = 0
        self._path: list[int] = []  # The subschemas that are being expanded.

    @property
    def steps(self) -> int:
        return MAX_SUBSCHEMAS - self._left + self._required_keys // _KEYS_IN_A_STEP

    def within(self, term: _Term, select: Callable[[Keywords], list[Any]]) -> _Term | None:
        """The term for a member or an item of the value that `term` describes."""
        if self._left <= 0:
            return None
        if isinstance(term, _Subschema):
            selected = select(term.keywords)
            self._left -= len(selected) // _KEYS_IN_A_STEP
            options = [option for option in selected if option not in (None, False)]
            return _joined(_AnyOf, self._terms(options, term.scope))
        # The new term keeps the levels of the old one, so they count towards its depth.
        self._path.append(id(term))
        parts = [self.within(part, select) for part in term.parts]
        self._path.pop()
        return _joined(type(term), parts)

    def term(self, schema: Any, scope: Scope) -> _Term | None:
        """Expand a subschema, with all that it refers to and combines."""
        self._left -= 1
        if isinstance(schema, bool):
            return _Subschema(_ANYTHING, scope) if schema else _AnyOf([])
        if not isinstance(schema, Mapping) or id(schema) in self._path:
            return None
        if self._left < 0 or len(self._path) >= _MAX_DEPTH:
            return None
        self._path.append(id(schema))
        term = self._with_applied(schema, scope)
        self._path.pop()
        return term

    def _with_applied(self, schema: Keywords, scope: Scope) -> _Term | None:
        parts: list[_Term | None] = [_Subschema(schema, scope)]
        self._required_keys += min(len(list_at(schema, "required")), MAX_REQUIRED)
        for keyword in REFERENCES:
            if keyword in schema:
                target, target_scope = self._references.follow(schema, keyword, scope)
                if id(target) in self._path and not schema.keys() & {"type", "properties", "items"}:
                    return None  # As an option of a union, a bare circle must not admit every type.
                parts.append(self.term(target, target_scope))
        parts += self._terms(list_at(schema, "allOf"), scope)
        for keyword in ("anyOf", "oneOf"):
            parts.append(_joined(_AnyOf, self._terms(list_at(schema, keyword), scope)))
        return _joined(_AllOf, parts)

    def _terms(self, schemas: list[Any], scope: Scope) -> list[_Term | None]:
        terms = []
        for schema in schemas:
            if self._left <= 0:
                break
            terms.append(self.term(schema, self._references.enter(schema, scope)))
        return terms


def _joined(kind: type[_AllOf | _AnyOf], terms: list[_Term | None]) -> _Term | None:
    parts = [term for term in terms if term is not None]
    if not parts:
        return None
    if len(parts) == 1:
        return parts[0]
    return kind(parts)


def _subschemas(term: _Term) -> Iterator[_Subschema]:
    waiting = [term]
    while waiting:
        term = waiting.pop()
        if isinstance(term, _Subschema):
            yield term
        else:
            waiting += reversed(term.parts)


def _declaring(term: _Term, key: str) -> tuple[_Term, bool]:
    """The term for an object that has the key, and whether it declares that key.

    A key that some options of a union declare shows that the value is one of those options.
    """
    if isinstance(term, _Subschema):
        return term, declares(term.keywords, key)
    each = [_declaring(part, key) for part in term.parts]
    declaring = [part for part, has_key in each if has_key]
    if isinstance(term, _AnyOf) and declaring:
        return _AnyOf(declaring), True
    return type(term)([part for part, _ in each]), bool(declaring)


def _required(term: _Term, document: _Document) -> dict[str, None]:
    """The keys that a term requires. They keep their order, so every process cuts them off alike."""
    if isinstance(term, _Subschema):
        return document.summary(term.keywords).required
    each = [_required(part, document) for part in term.parts]
    if isinstance(term, _AnyOf) and each:
        common = set(each[0]).intersection(*each[1:])
        return dict.fromkeys(filter(common.__contains__, each[0]))
    if len(each := list(filter(None, each))) == 1:
        return each[0]
    return dict.fromkeys(islice(dict.fromkeys(chain.from_iterable(each)), MAX_REQUIRED))


def _type_constraint(term: _Term, document: _Document) -> TypeConstraint:
    if isinstance(term, _Subschema):
        return document.summary(term.keywords).type_constraint
    each = [_type_constraint(part, document) for part in term.parts]
    if isinstance(term, _AllOf):
        return reduce(and_, each)
    return reduce(or_, each, TypeConstraint())
