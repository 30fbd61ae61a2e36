"""JSON Schema's keywords and references, and the types that a schema gives a value."""

from parsers.schema.keywords import ALL_TYPES, json_type
from parsers.schema.references import References, Scope
from parsers.schema.type_reader import Schema, TooCostly

__all__ = ["ALL_TYPES", "References", "Schema", "Scope", "TooCostly", "json_type"]
