"""Writes docs/vllm-flags.md: `python -m tests.cli.flags_page`.

With `--read-vllm` it first rewrites app/cli/vllm_flags.txt from the installed vLLM.
"""

import sys
import textwrap
from pathlib import Path

from tests.cli.vllm_parser import flag_list

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/vllm-flags.md"
FLAG_LIST = ROOT / "app/cli/vllm_flags.txt"

_TEXT = """\
<!-- Written by `python -m tests.cli.flags_page`, from app/settings.py and app/cli. -->
# The flags of `vllm serve`

This is what becomes of each of the {count} flags of vLLM 0.36.0. [Configuration](configuration.md) has the
spellings, and what else differs. To see only the flags with some word in their name:

```sh
prefrontal serve --help=lora
```

## Honoured by the front-end

| Flag | Meaning here |
|---|---|
{honoured}

## Not needed

The server starts, and writes a line with the reason.

| Flag | Why |
|---|---|
{unneeded}

A parser plug-in has [a condition](configuration.md#parser-plug-ins).

## Refused

The server stops at once, with the reason. A flag that is turned off, or set to `None`, only gets a line.

| Flag | Why | Instead |
|---|---|---|
{refused}

## Passed to the engine

These work as they do under `vllm serve`, but for the values and keys above. `--help=engine` describes them.
[On the CPU](configuration.md#devices), those for GPUs don't apply.

{engine}
"""


def page():
    # Imported late, so that they read a list that has just been rewritten.
    from app.cli.flag_table import FLAG_RULES, SETTINGS, VLLM_FLAGS, Refused, SameAs, Unneeded, flag_name
    from app.settings import Settings

    honoured = {("--config",): ["a YAML file of flags"]}
    for name in VLLM_FLAGS.keys() & SETTINGS.keys():
        honoured[name, *VLLM_FLAGS[name].other_names] = [Settings.model_fields[SETTINGS[name]].description]
    entries = {}
    for entry, rule in sorted(FLAG_RULES.items()):
        entries.setdefault(rule, []).append(entry)
    unneeded, refused = {}, {}
    for rule, names in entries.items():
        match rule:
            case SameAs(setting, is_opposite):
                honoured[*names,] = [
                    f"the {'opposite of' if is_opposite else 'same as'} `{flag_name(setting)}`"
                ]
            case Unneeded(reason):
                unneeded[*names,] = [reason]
            case Refused(reason, instead):
                refused[*names,] = [reason, instead]
    placed = {*SETTINGS, *FLAG_RULES, "--config"}
    engine = [f"`{name}`" for name in VLLM_FLAGS if name not in placed]
    return _TEXT.format(
        count=len(VLLM_FLAGS),
        honoured=_rows(honoured),
        unneeded=_rows(unneeded),
        refused=_rows(refused),
        engine=textwrap.fill(", ".join(engine), 120, break_on_hyphens=False),
    )


def _rows(table):
    rows = []
    for names, cells in sorted(table.items()):
        flags = ", ".join(f"`{name}`" for name in names)
        texts = [cell.removesuffix(".").replace("|", r"\|") for cell in cells]
        rows.append(f"| {flags} | {' | '.join(texts)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    if "--read-vllm" in sys.argv:
        FLAG_LIST.write_text(flag_list())
    PAGE.write_text(page())
