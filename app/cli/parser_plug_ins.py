"""vLLM's parser plug-ins are never loaded. A parser that only a plug-in defines is left to the template."""

from app.settings import Settings
from parsers.family_registry import PLUG_IN, check_parser_names

# For each flag that names a plug-in, the setting that names its parser.
_PARSER_SETTINGS = {
    "--reasoning-parser-plugin": "reasoning_parser",
    "--structured-outputs-config.reasoning_parser_plugin": "reasoning_parser",
    "--tool-parser-plugin": "tool_call_parser",
}


def without_plug_ins(settings: Settings, notes: dict[str, str]) -> tuple[Settings, dict[str, str]]:
    """`notes` has an entry for each plug-in flag that was given."""
    for flag, setting in _PARSER_SETTINGS.items():
        name = getattr(settings, setting)
        if flag in notes and not _is_known(setting, name):
            settings = settings.model_copy(update={setting: PLUG_IN})
            note = (
                f"{flag} is not loaded: the format of {name} is read from the chat template, "
                "and the start fails if that doesn't show it."
            )
            notes = notes | {flag: note}
    return settings, notes


def _is_known(setting: str, name: str | None) -> bool:
    try:
        check_parser_names(**{"reasoning_parser": None, "tool_call_parser": None, setting: name})
    except LookupError:
        return False
    return True
