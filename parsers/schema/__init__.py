"""The one reader of what types a JSON Schema gives a value."""

from parsers.schema.keywords import ALL_TYPES, json_type, stated_types
from parsers.schema.reader import Schema, TooCostly
from parsers.schema.references import References, Scope

__all__ = ["ALL_TYPES", "References", "Schema", "Scope", "TooCostly", "json_type", "stated_types"]
