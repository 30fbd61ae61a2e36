import re
import subprocess
import sys
from pathlib import Path

import pytest

from parsers import choose_family, detect_family, get_family
from parsers.families import BUILT_IN

ROOT = Path(__file__).parents[2]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(LookupError, match=r"'nope'.*hermes"):
        get_family("nope")
    with pytest.raises(LookupError, match=r"tool-call parser 'nope'.*qwen3_coder"):
        choose_family(None, None, "nope")


def test_the_template_decides_before_the_architecture():
    assert detect_family("<seed:tool_call>", ["GptOssForCausalLM"]).name == "seed_oss"
    assert detect_family("<think>", ["DeepseekV4ForCausalLM"]).name == "deepseek_v4"
    assert detect_family(None, ["KimiK3ForConditionalGeneration"]).name == "kimi_k3"
    assert detect_family(None, ["LlamaForCausalLM"]) is None


@pytest.mark.parametrize("family", BUILT_IN, ids=lambda family: family.name)
def test_no_family_hides_another(family):
    for fingerprint in family.fingerprints:
        assert detect_family(" ".join(fingerprint)).name == family.name
    for architecture in family.architectures:
        assert detect_family(None, [architecture]) is family


@pytest.mark.parametrize(
    ("detected", "reasoning_parser", "tool_call_parser"),
    [
        ("hermes", "qwen3", "hermes"),
        ("nemotron_v3", "nemotron_v3", "qwen3_coder"),
        ("glm53", "glm45", "glm47"),
        ("deepseek_r1", "deepseek_r1", "deepseek_v3"),
        ("gpt_oss", "openai_gptoss", "openai"),
        ("mistral_array", None, "mistral"),
        ("granite3", "granite", "granite"),
    ],
)
def test_the_usual_flags_keep_the_detected_family(detected, reasoning_parser, tool_call_parser):
    family = get_family(detected)
    assert choose_family(family, reasoning_parser, tool_call_parser) is family


def test_each_flag_replaces_its_own_half():
    hermes, seed = get_family("hermes"), get_family("seed_oss")
    mixed = choose_family(hermes, None, "seed_oss")
    assert (mixed.calls, mixed.reasoning.opener, mixed.thinking) == (seed.calls, "<think>", hermes.thinking)
    mixed = choose_family(hermes, "seed_oss", None)
    assert (mixed.calls, mixed.reasoning.opener) == (hermes.calls, "<seed:think>")
    assert choose_family(None, None, "hermes").reasoning is None
    assert not choose_family(None, "deepseek_r1", None).has_calls
    assert choose_family(None, None, "openai") is get_family("gpt_oss")
    assert choose_family(None, None, None) is get_family("plain")


def test_the_table_of_families_is_complete():
    page = (ROOT / "docs/families.md").read_text()
    for family in BUILT_IN:
        for name in (family.name, *family.reasoning_parsers, *family.tool_call_parsers):
            assert f"`{name}`" in page


def test_the_documented_third_party_family_works(tmp_path):
    page = (ROOT / "docs/adding-a-family.md").read_text()
    module = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    check = """import parsers; assert parsers.detect_family('<use tool="a"><arg key="b">').name == "acme" """
    entry_point = re.search(r'^(\w+) = "(\w+:\w+)"', page, re.MULTILINE)
    (tmp_path / "acme_family.py").write_text(module)
    metadata = tmp_path / "acme_family-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-family\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[prefrontal.families]\n{entry_point[1]} = {entry_point[2]}\n"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, check=True)
