"""vLLM's own parser for `vllm serve`, and `app/cli/vllm_flags.txt` as that parser would have it."""

from functools import cache
from unittest import mock

_TAKES = {0: [], None: ["VALUE"], "?": ["[VALUE]"], "+": ["VALUE..."]}


@cache
def parsers():
    """That of the whole command, and that of the engine flags alone."""
    from vllm.config import DeviceConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # The defaults include a device, and a test's process may have no platform.
    with mock.patch.object(DeviceConfig, "__post_init__", lambda _: None):
        whole = make_arg_parser(FlexibleArgumentParser(add_help=False))
        return whole, AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))


def flag_list():
    whole, _ = parsers()
    lines = []
    for action in whole._actions:
        spellings = [name for name, owner in whole._option_string_actions.items() if owner is action]
        if not spellings:
            continue
        off = [name for name in spellings if name in getattr(action, "negative_option_strings", ())]
        line = [name for name in spellings if name not in off] + _TAKES[action.nargs]
        lines.append(" ".join([*line, "|", *off] if off else line))
    return "".join(f"{line}\n" for line in sorted(lines))
