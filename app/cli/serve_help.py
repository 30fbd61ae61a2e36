"""`prefrontal serve --help`, and `--help=WORD` for what becomes of particular flags."""

import argparse
from typing import Any, Literal, cast, get_args, get_origin

from app.cli.flag_rules import VERDICTS, Refused, SameAs, Unneeded
from app.cli.spellings import FLAGS, SETTINGS, flag_name
from app.cli.vllm_flags import Takes
from app.settings import Settings

_EPILOG = """\
Every setting is also a variable: --max-body-bytes is PREFRONTAL_MAX_BODY_BYTES.
vLLM's engine flags work too, such as --max-model-len, --max-num-seqs, --dtype and
--tensor-parallel-size. --help=engine describes them. --help=WORD says what becomes
of each flag with WORD in its name, and --help=all of every flag."""


def settings_help() -> str:
    """argparse only lays the page out."""
    parser = argparse.ArgumentParser(
        prog="prefrontal serve",
        usage="prefrontal serve MODEL [flags]",
        description="Serve a model over the OpenAI and Anthropic APIs.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    groups: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        title = cast(dict[str, str], Settings.model_fields[setting].json_schema_extra)["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        text = _description(setting).replace("%", "%%")
        groups[title].add_argument(name, *FLAGS[name].other_names, help=text, **_shape(name))
    return parser.format_help().rstrip()


def search_help(word: str) -> str:
    wanted = "" if word == "all" else word.lower().replace("_", "-")
    entries = [entry for entry in sorted(FLAGS | VERDICTS) if wanted in entry.replace("_", "-")]
    lines = [f"{entry}\n    {_outcome(entry)}" for entry in entries]
    return "\n".join(lines) or f"No flag has {word!r} in its name. See --help and --help=engine."


def _outcome(entry: str) -> str:
    if entry in SETTINGS:
        return _description(SETTINGS[entry])
    match VERDICTS.get(entry):
        case SameAs(setting, is_opposite):
            return f"the {'opposite of' if is_opposite else 'same as'} {flag_name(setting)}"
        case Unneeded(reason):
            return f"not needed: {reason}"
        case Refused(reason, instead):
            return f"not supported: {reason} {instead}"
    if entry == "--config":
        return "a YAML file of flags"
    return "goes to the engine; see --help=engine"


def _description(setting: str) -> str:
    field = Settings.model_fields[setting]
    shown = "" if field.default in (None, False, "", [], {}) else f" (default: {field.default})"
    return f"{field.description}{shown}"


def _shape(name: str) -> dict[str, Any]:
    annotation = Settings.model_fields[SETTINGS[name]].annotation
    if FLAGS[name].takes is Takes.NOTHING:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    if FLAGS[name].takes is Takes.VALUES:
        return {"nargs": "+", "metavar": "VALUE"}
    return {"metavar": "VALUE"}
