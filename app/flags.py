"""The flags of `prefrontal serve`: ours become the settings, and the rest go to the engine."""

import argparse
import json
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from app.errors import StartupError
from app.settings import Settings

_EPILOG = """\
Every setting is also a variable: --max-body-bytes is PREFRONTAL_MAX_BODY_BYTES.
All of vLLM's engine flags work too, such as --max-model-len, --max-num-seqs, --dtype and
--tensor-parallel-size. --help=engine lists them."""

# Flags of `vllm serve` that ask for what always holds here.
_ALWAYS_ON = ("--enable-auto-tool-choice", "--enable-prompt-tokens-details", "--enable-request-id-headers")


def parse_serve_flags(words: list[str]) -> tuple[Settings, list[str]]:
    parser = _parser()
    given, engine_flags = parser.parse_known_args(_with_config_file([_dashed(word) for word in words]))
    try:
        settings = Settings(**{k: v for k, v in vars(given).items() if k in Settings.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise StartupError(f"{_flag(name)} (PREFRONTAL_{name.upper()}): {problem['msg']}.") from None
    if not (engine_flags or settings.model):
        raise StartupError("Name a model: prefrontal serve MODEL")
    return settings, engine_flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefrontal serve",
        usage="prefrontal serve MODEL [flags]",
        description="Serve a model over the OpenAI and Anthropic APIs.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    groups: dict[str, Any] = {}
    for name, field in Settings.model_fields.items():
        title = cast(dict[str, str], field.json_schema_extra)["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(_flag(name), **_options(field))
    legacy = parser.add_argument_group("as in vllm serve")
    legacy.add_argument(*_ALWAYS_ON, action="store_true", help="always on")
    legacy.add_argument(
        "--disable-uvicorn-access-log", action="store_false", dest="access_log", help="--no-access-log"
    )
    return parser


def _options(field: FieldInfo) -> dict[str, Any]:
    shown = "" if field.default in (None, False, "", [], {}) else f" (default: {field.default})"
    options: dict[str, Any] = {"help": f"{field.description}{shown}"}
    if field.annotation is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is Literal:
        return options | {"choices": get_args(field.annotation)}
    if get_origin(field.annotation) is list:
        return options | {"nargs": "+", "action": "extend", "metavar": "VALUE"}
    return options | {"metavar": "VALUE"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _dashed(word: str) -> str:
    """vLLM takes `--served_model_name` too. After a dot come the keys of a JSON flag, which stay."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :]


def _with_config_file(words: list[str]) -> list[str]:
    finder = argparse.ArgumentParser(prog="prefrontal serve", add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, words = finder.parse_known_args(words)
    if found.config is None:
        return words
    try:
        values = yaml.safe_load(Path(found.config).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"--config: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise StartupError(f"--config: {found.config} must map flags to values, as in `port: 8000`.")
    given = {word.partition("=")[0] for word in words}
    flags = {_flag(str(name)): value for name, value in values.items()}
    saved = [word for flag, value in flags.items() if flag not in given for word in _spell(flag, value)]
    model = words[:1] if words and not words[0].startswith("-") else []
    return [*model, *saved, *words[len(model) :]]


def _spell(flag: str, value: Any) -> list[str]:
    field = Settings.model_fields.get(flag[2:].replace("-", "_"))
    if isinstance(value, bool) and field and field.annotation is not bool:
        return [flag, "on" if value else "off"]  # YAML reads these two words as booleans.
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    if value is None or value == []:
        return []
    items = value if isinstance(value, list) else [value]
    return [flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in items)]
