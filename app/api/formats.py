"""`response_format` and vLLM's `structured_outputs`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from app.errors import Refusal
from app.generation.constraints import Format


class JsonSchema(BaseModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | bool | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def format(self) -> Format | None:
        if self.type != "json_schema":
            return Format("json_object") if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema_ is None:
            param = "response_format.json_schema.schema"
            raise Refusal(f"{param} is needed when the type is json_schema.", param=param)
        return Format("json_schema", self.json_schema.schema_)


class FlatFormat(JsonSchema):
    """The Responses and Messages APIs put the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]

    def format(self, param: str) -> Format | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise Refusal(f"{param}.schema is needed when the type is json_schema.", param=f"{param}.schema")
        return None if self.type == "text" else Format(self.type, self.schema_, param)


class StructuredOutputs(BaseModel, extra="allow"):
    """Exactly one of these."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    def format(self) -> Format:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise Refusal(
                    f"structured_outputs has no option {name[:64]!r} here.", param="structured_outputs"
                )
        formats = (
            Format("json_schema", self.json_, "structured_outputs.json"),
            Format("json_object", self.json_object or None, "structured_outputs.json_object"),
            Format("regex", self.regex, "structured_outputs.regex"),
            Format("choice", self.choice, "structured_outputs.choice"),
            Format("grammar", self.grammar, "structured_outputs.grammar"),
            Format("structural_tag", self.structural_tag, "structured_outputs.structural_tag"),
        )
        given = [each for each in formats if each.value is not None]
        if len(given) != 1:
            message = "structured_outputs takes exactly one of json, json_object, regex, choice and grammar."
            raise Refusal(message, param="structured_outputs")
        return given[0]
