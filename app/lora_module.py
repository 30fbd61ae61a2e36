"""An adapter as an operator names it, in `--lora-modules` or in a request to load one."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _check_name(name: str) -> str:
    # `vllm:lora_requests_info` lists names with commas between them, and routers trim each one.
    if "," in name or not name.isprintable() or name != name.strip():
        raise ValueError("An adapter's name must be printable, with no comma and no space at either end")
    return name


AdapterName = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_check_name)]
AdapterPath = Annotated[str, Field(min_length=1, max_length=4096)]


class LoraModule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: AdapterName
    path: AdapterPath
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if given.lstrip().startswith("{"):
            return json.loads(given)
        name, equals, path = given.partition("=")
        if not equals:
            raise ValueError("Give NAME=PATH, or a JSON object with name and path")
        return {"name": name, "path": path}


def _split(given: Any) -> Any:
    """A variable holds NAME=PATH words, or JSON. Charts pass an empty word where there is no adapter."""
    if not isinstance(given, str):
        return [item for item in given if item]
    if given.lstrip().startswith("["):
        return json.loads(given)
    if given.lstrip().startswith("{"):
        return [given]
    return given.split()


def _check_distinct(modules: list[LoraModule]) -> list[LoraModule]:
    if len({module.name for module in modules}) < len(modules):
        raise ValueError("Two adapters have the same name")
    return modules


LoraModules = Annotated[list[LoraModule], BeforeValidator(_split), AfterValidator(_check_distinct)]
