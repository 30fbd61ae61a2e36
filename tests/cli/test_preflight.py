"""What the flags name and the machine lacks is reported before vLLM is imported."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from app.cli import preflight
from app.cli.flags import parse_serve_flags
from app.errors import StartupError
from tests.cli.vllm_parser import parsers
from tests.support.server import environment

DOCKER = Path(__file__).parents[2] / "docker"
NIXL = {"kv_connector": "NixlConnector"}
MULTI = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL]}}


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """A working folder with a few files, on a machine with no GPU and no optional package."""
    monkeypatch.chdir(tmp_path)
    for name in ("model/config.json", "mistral/params.json", "adapter/adapter_config.json", "empty/notes"):
        Path(name).parent.mkdir()
        Path(name).write_text("{}")
    Path("bad.jinja").write_text("Fine\n{% for %}")
    Path("good.jinja").write_text("{% generation %}{{ messages | tojson }}{% endgeneration %}")
    monkeypatch.setattr(preflight, "find_spec", lambda module: None)
    monkeypatch.setattr(preflight, "_lacks_gpu_driver", lambda: True)


def check(line):
    preflight.check_start(*parse_serve_flags(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("/no/model", "MODEL: /no/model doesn't exist."),
        ("--model ./modle", "MODEL: ./modle doesn't exist in /"),
        ("models/org/name", "MODEL: models/org/name doesn't"),
        ("empty", "MODEL: the folder empty has no config.json."),
        ("m --tokenizer ../none", "--tokenizer: ../none doesn't"),
        ("m --generation-config none/", "--generation-config: none/ doesn't"),
        ("""m -sc '{"model": "/no/draft"}'""", "--speculative-config.model: /no/draft doesn't"),
        ("m --watermark-config.key_file key", "--watermark-config.key_file: key doesn't"),
        ("m --lora-modules a=adapter b=/no/adapter", "--lora-modules b: /no/adapter doesn't"),
        ("m --lora-modules a=empty", "--lora-modules a: empty has no adapter_config.json."),
        ("m --ssl-certfile nope.pem", "--ssl-certfile: nope.pem doesn't"),
        ("m --ssl-certfile good.jinja --ssl-keyfile nope.key", "--ssl-keyfile: nope.key doesn't"),
        ("m --ssl-ca-certs empty", "--ssl-ca-certs: empty is a folder"),
        ("m --api-key-file keys", "--api-key-file: keys doesn't"),
        ("m --allowed-local-media-path good.jinja", "--allowed-local-media-path: good.jinja is not a folder"),
        ("m --chat-template nope.jinja", "--chat-template: nope.jinja doesn't"),
        (
            "m --chat-template bad.jinja",
            "--chat-template bad.jinja: The chat template is not valid Jinja: line 2",
        ),
        ("m --chat-template '{{ a | nope }}'", "--chat-template: The chat template is not valid Jinja"),
        ("m --device cuda", "--device cuda: no GPU was found"),
        (f"m --kv-transfer-config '{json.dumps(MULTI)}'", "NixlConnector needs the Python package nixl"),
        ("m --kv-transfer-config.kv_connector MooncakeStoreConnector", "KV_CONNECTORS=mooncake"),
        ("m --kv-offloading-backend lmcache --kv-offloading-size 8", "KV_CONNECTORS=lmcache"),
        ("m -ep --all2all-backend deepep_low_latency", "--all2all-backend: deepep_low_latency needs"),
    ],
)
def test_what_is_missing_is_named(line, said):
    with pytest.raises(StartupError, match=re.escape(said)):
        check(line)


def test_what_may_still_work_is_let_through():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("{{ messages }}")
    for line in (
        "model --chat-template good.jinja --lora-modules a=adapter b=org/adapter",
        "mistral --chat-template tool_use --tokenizer org/name --generation-config vllm",
        "empty --hf-config-path model --mm-encoder-fp8-scale-path None",
        "s3://bucket/org/name --tokenizer ./model",
        "org/name/file.gguf",
        "m --headless --ssl-certfile nope.pem --chat-template nope.jinja",
        "m --all2all-backend deepep_low_latency -ep --no-enable-expert-parallel",
        "m --kv-transfer-config.kv_connector OffloadingConnector --kv-offloading-backend lmcache",
        "m --kv-transfer-config.kv_connector NixlOfOurs --kv-transfer-config.kv_connector_module_path ours",
        f"m --chat-template /dev/fd/{reading}",
    ):
        check(line)
    with open(reading) as pipe:
        assert pipe.read() == "{{ messages }}"


def test_the_flags_and_keys_that_it_checks_are_vllms():
    from vllm.config import VllmConfig

    for entry in (*preflight._FOLDERS_OR_NAMES, *preflight._ENGINE_FILES):
        flag, _, key = entry.partition(".")
        action = parsers()[1]._option_string_actions[flag]
        if key:
            kind = VllmConfig.__annotations__[action.dest]
            assert any(hasattr(each, key) for each in getattr(kind, "__args__", [kind])), entry


def test_each_build_argument_that_it_advises_is_the_images():
    for _, argument in preflight._PACKAGES.values():
        name, _, value = argument.partition("=")
        assert f"\nARG {name}=" in (DOCKER / "Dockerfile").read_text()
        assert name != "KV_CONNECTORS" or (DOCKER / "extras" / f"{value}.txt").exists()


def test_the_commands_check_before_they_import_vllm():
    script = """if True:
        import sys
        from app.cli.command import main
        for line in ("serve ./none", "serve model --chat-template bad.jinja", "inspect ./none"):
            sys.argv[1:] = line.split()
            assert main() == 1
        assert not {"vllm", "torch", "transformers"} & sys.modules.keys()
    """
    command = [sys.executable, "-c", script]
    env = environment(PYTHONPATH=str(DOCKER.parent))
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert len(done.stderr.splitlines()) == 3
