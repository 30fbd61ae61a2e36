"""The flags of `prefrontal serve`: ours become the settings, and the engine's go on to it."""

import json
import sys
from typing import Any

from pydantic import ValidationError

from app.cli.config_file import with_config_file
from app.cli.options import Option, read_options
from app.cli.parser_plug_ins import without_plug_ins
from app.cli.sorting import SortedOptions
from app.cli.spellings import flag_name, setting_type
from app.cli.values import joined_object, number_or_text
from app.cli.vllm_flags import VLLM_FLAGS
from app.errors import StartupError
from app.settings import Settings


def parse_serve_flags(words: list[str]) -> tuple[Settings, list[str]]:
    """The settings and the engine's command line. An unneeded flag gets a line on standard error."""
    model, options = read_options(words)
    sorted_options = SortedOptions()
    for option in with_config_file(options):
        sorted_options.add(option)
    settings = _settings(sorted_options.settings)
    if not (model or settings.model):
        raise StartupError("Name a model: prefrontal serve MODEL")
    settings, notes = without_plug_ins(settings, sorted_options.notes)
    for note in notes.values():
        print(f"prefrontal: {note}", file=sys.stderr)
    engine_flags = [word for option in sorted_options.engine for word in option.words()]
    return settings, [model, *engine_flags] if model else engine_flags


def _settings(options: dict[str, list[Option]]) -> Settings:
    values = {name: _value(name, given) for name, given in options.items()}
    if values.get("api_server_count") == "0":  # vLLM's other way to say --headless.
        values |= {"api_server_count": None, "headless": True}
    try:
        return Settings(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:  # A rule about several settings.
            raise StartupError(problem["msg"].removeprefix("Value error, ")) from None
        name = str(problem["loc"][0])
        raise StartupError(f"{flag_name(name)} (PREFRONTAL_{name.upper()}): {problem['msg']}.") from None


def _value(setting: str, given: list[Option]) -> Any:
    """What pydantic gets for a setting. None leaves it unset. The last option wins, but lists add up."""
    kind = setting_type(setting)
    if dotted := [option for option in given if option.keys]:
        if kind is not dict:
            raise StartupError(f"{flag_name(setting)} is not a JSON object, so it has no keys.")
        return json.dumps(joined_object(dotted))
    if kind is bool:
        return not given[-1].is_off
    if kind is list:
        return [value for option in given for value in option.values]
    (text,) = given[-1].values
    # Charts write these for a value that isn't set, and vLLM reads them so.
    is_blank = text == "None" or (text == "" and kind is not str)
    if is_blank and flag_name(setting) in VLLM_FLAGS:
        return None
    return number_or_text(text) if kind is int else text
