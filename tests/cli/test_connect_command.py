"""What `prefrontal connect` prints. `tests/system/clients` gives that to the real agents."""

import json
import socket
import subprocess
import sys
import tomllib

import pytest

from app.cli.connect_command import connect
from tests.check.toy_server import ToyServer
from tests.support.client import KEYS
from tests.support.wire import without_model

AGENTS = ["claude", "codex", "opencode"]
CATALOGUE = "/v1/models?client_version=0.1.0"
AWKWARD = "a'b\"c\\ $(touch ran) `x` {env:HOME} {file:/etc/hostname}\n[table] é 🙂 \x7f\x1b"


@pytest.fixture(autouse=True)
def _plain_surroundings(monkeypatch, tmp_path):
    for name in ("PREFRONTAL_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")  # Loading the system's would take most of the time.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.fixture
def printed(capsys):
    def printed(*words):
        assert connect(list(words)) == 0
        return capsys.readouterr()

    return printed


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        assert connect(list(words)) == 1
        out, err = capsys.readouterr()
        assert not out and err.count("\n") == 1
        return err

    return refusal


def toy(entries=({"slug": "toy"},), **card):
    """With no `entries`, it answers as a router that lists the models itself."""
    server = ToyServer(**card)
    body = {"data": server.cards} if entries is None else {"models": entries}
    server.canned[CATALOGUE] = [(200, {}, body)] * 3
    return server


def evaluated(settings, **variables):
    """The variables of a shell that has evaluated the settings, or None if it has refused."""
    done = subprocess.run(
        ["sh", "-c", 'eval "$1"; env -0', "sh", settings], env=variables, capture_output=True
    )
    pairs = (each.split("=", 1) for each in done.stdout.decode().split("\0")[:-1])
    return None if done.returncode else dict(pairs)


def test_claude_code_gets_every_model_and_no_key_of_the_users(hermes, printed):
    variables = evaluated(printed("claude", hermes.url).out, ANTHROPIC_API_KEY="sk-ant-own")
    assert variables["ANTHROPIC_BASE_URL"] == hermes.url
    assert {value for name, value in variables.items() if name.endswith("_MODEL")} == {hermes.model}
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_API_KEY"]) == ("none", "")


@pytest.mark.parametrize("context", [24576, 32768, 65535, 65536, 131072, 262144])
def test_claude_code_compacts_late_but_in_time(printed, context):
    with toy(max_model_len=context) as server:
        variables = evaluated(printed("claude", server.url).out)
    told, reply = (int(variables[f"CLAUDE_CODE_MAX_{each}_TOKENS"]) for each in ("CONTEXT", "OUTPUT"))
    assert context * 0.65 < told - min(reply, 20_000) - 13_000 <= context - reply
    assert told == context or context < 65536


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/responses"])
def test_codex_gets_the_catalogue_whatever_was_typed(hermes, printed, ending):
    out, err = printed("codex", f"127.0.0.1:{hermes.port}{ending}")
    config = tomllib.loads(out)
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], provider["base_url"], err) == (hermes.model, f"{hermes.url}/v1", "")
    assert provider["model_catalog_url"] == f"{hermes.url}/v1/models" and "env_key" not in provider
    assert provider["capabilities"] == {"remote_compaction": "v2"}


def test_appending_to_a_file_brings_advice(hermes, capfd):
    print("[features]", flush=True)
    assert connect(["codex", hermes.url]) == 0
    assert "to its top" in capfd.readouterr().err


def test_opencode_gets_every_name_with_its_abilities(keyed, printed, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEYS["ada"])
    config = json.loads(printed("opencode", keyed.url, "--model", "harbour").out)
    provider = config["provider"]["prefrontal"]
    assert config["model"] == config["small_model"] == "prefrontal/harbour"
    assert provider["options"] == {"baseURL": f"{keyed.url}/v1", "apiKey": "{env:VLLM_API_KEY}"}
    assert list(provider["models"]) == ["pilot", "harbour"]
    model = provider["models"]["harbour"]
    assert (model["limit"]["context"], model["reasoning"], model["attachment"]) == (32768, True, False)


def test_a_path_prefix_and_images(printed):
    with toy(root="/llm") as server:
        provider = json.loads(printed("opencode", f"{server.url}/v1").out)["provider"]["prefrontal"]
    assert provider["options"]["baseURL"].endswith("/llm/v1")
    model = provider["models"]["toy"]
    assert (model["modalities"]["input"], model["reasoning"]) == (["text", "image"], False)


@pytest.mark.parametrize("agent", AGENTS)
def test_the_key_is_named_and_never_printed(keyed, printed, agent):
    out, err = printed(agent, keyed.url, "--api-key", KEYS["ada"])
    assert KEYS["ada"] not in out + err and "PREFRONTAL_API_KEY" in out
    assert "Export PREFRONTAL_API_KEY" in err and "--model chooses another: 'harbour'" in err


def test_a_shell_without_the_key_sets_nothing(keyed, printed):
    settings = printed("claude", keyed.url, "--api-key", KEYS["ada"]).out
    assert evaluated(settings) is None
    assert evaluated(settings, PREFRONTAL_API_KEY="a b")["ANTHROPIC_AUTH_TOKEN"] == "a b"


def test_a_name_stays_text(printed):
    with toy([{"slug": AWKWARD}], id=AWKWARD) as server:
        shell, toml, opencode = (printed(agent, server.url).out for agent in AGENTS)
    assert evaluated(shell)["ANTHROPIC_MODEL"] == tomllib.loads(toml)["model"] == AWKWARD
    assert list(json.loads(opencode)["provider"]["prefrontal"]["models"]) == [AWKWARD]
    assert "{env:" not in opencode and "{file:" not in opencode


def test_an_adapter_is_used_only_by_name(printed, refusal):
    with toy() as server:
        server.cards.insert(0, server.cards[0] | {"id": "sql", "parent": "toy"})
        assert tomllib.loads(printed("codex", server.url).out)["model"] == "toy"
        assert tomllib.loads(printed("codex", server.url, "--model", "sql").out)["model"] == "sql"
        assert "It serves: sql, toy." in refusal("codex", server.url, "--model", "other")


def test_without_a_catalogue_codex_is_told_the_context(printed):
    with toy(None) as server:
        out, err = printed("codex", server.url)
    assert tomllib.loads(out)["model_context_window"] == 4096 and "model_catalog_url" not in out
    assert "won't offer apply_patch" in err and "4,096 tokens is small for Codex" in err


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"tasks": ["embed"]}, "is to embed. An agent needs one that chats"),
        ({"max_model_len": None}, "doesn't give the context"),
        ({"entries": []}, "has no chat template"),
        ({"key": "sk-1"}, "needs an API key"),
    ],
)
def test_a_server_that_an_agent_cannot_use(refusal, traits, message):
    with toy(**traits) as server:
        assert message in refusal("claude", server.url)


def test_a_server_that_loads_or_is_not_there(refusal):
    with without_model() as url:
        assert "is not ready, and --wait SECONDS" in refusal("codex", url)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert "nothing listens there" in refusal("codex", f"127.0.0.1:{reserved.getsockname()[1]}")


def test_the_command_loads_nothing_heavy(hermes):
    code = "import sys; from app.cli.command import main; main(); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, "connect", "codex", hermes.url], capture_output=True)
    assert tomllib.loads(done.stdout.decode())["model"] == hermes.model
    assert {"vllm", "torch", "transformers", "fastapi"}.isdisjoint(done.stderr.decode().split())
