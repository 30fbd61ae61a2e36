"""What `prefrontal serve --help` shows can be typed as it stands."""

import re
import shlex

from app.cli.flag_table import FLAG_RULES, SETTINGS, VLLM_FLAGS, Takes
from app.cli.flags import parse_serve_flags
from app.cli.serve_help import settings_help
from tests.cli.vllm_parser import parsers


def test_the_examples_parse_here_and_in_vllm(tmp_path, monkeypatch, capsys):
    page = settings_help().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_text(re.search(r"on lines such as `(.*)`", page)[1])
    lengths = []
    for line in re.findall(r"^  prefrontal serve (.*)", page, re.MULTILINE):
        _, (model, *engine_flags) = parse_serve_flags(shlex.split(line))
        assert model == line.split()[0]
        lengths.append(parsers()[1].parse_args(engine_flags).max_model_len)
    assert lengths == [None, 32768, None, 32768]
    assert "prefrontal:" not in capsys.readouterr().err


def test_the_engine_flags_that_it_shows_go_to_the_engine():
    section = settings_help().partition("\nengine:\n")[2].partition("\nmodel:\n")[0]
    shown = dict(re.findall(r"^  (--[a-z-]+)(?:, -[a-z]+)?( [A-Z]+)?", section, re.MULTILINE))
    assert {"--max-model-len", "--tensor-parallel-size", "--gpu-memory-utilization"} <= shown.keys()
    for name, value in shown.items():
        assert name not in SETTINGS and name not in FLAG_RULES
        assert VLLM_FLAGS[name].takes is (Takes.VALUE if value else Takes.NOTHING)


def test_arguments_are_named():
    page = settings_help()
    for usage in ("\n  MODEL ", "--shutdown-timeout SECONDS", "--max-body-bytes BYTES", "--api-key KEY [KEY"):
        assert usage in page
