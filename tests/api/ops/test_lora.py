"""Adapters through the routes, over the stub engine. `tests/system/model/lora` has real weights."""

import gc
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from vllm.config import LoRAConfig

from app.cli.flags import parse_serve_flags
from app.errors import ApiError, StartupError
from app.lora_adapters import Loader
from app.settings import LoraModule
from tests.support.adapters import write_adapter
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.local_server import on_loop
from tests.support.operated import PLAIN, operated_server
from tests.support.replay import say, saying
from tests.support.tokens import GENERATE

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with operated_server(tmp_path_factory) as server:
        yield server


@pytest.fixture
def server(shared, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    yield shared
    shared.core.stub.controls.refusals.clear()
    for name in list(shared.core.service.adapters.listed()):
        shared.core.service.adapters.remove(name)


def load(server, name, path, **fields):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(path), **fields})


def chosen(server, name):
    """The adapter that the engine was given for a request to `name`."""
    assert server.chat(saying("a"), model=name)["model"] == name
    return server.core.stub.received[-1].lora_request


def test_an_adapter_is_listed_and_chosen_in_every_protocol(server, tmp_path):
    path = write_adapter(tmp_path / "a")
    assert load(server, "team/sql", path).text == "Success: LoRA adapter 'team/sql' added successfully."
    base, card = server.openai.models.list()
    assert (card.id, card.root, card.parent, base.parent) == ("team/sql", path, base.id, None)
    assert server.http.get("/v1/models/team/sql").json()["root"] == path
    for_codex = server.http.get("/v1/models?client_version=0.177.3").json()["models"]
    assert [entry["slug"] for entry in for_codex] == [base.id, "team/sql"]
    for create in (
        lambda: server.openai.chat.completions.create(model="team/sql", messages=saying("a")),
        lambda: server.openai.completions.create(model="team/sql", prompt=say("a")),
        lambda: server.openai.responses.create(model="team/sql", input=say("a")),
        lambda: server.anthropic.messages.create(model="team/sql", messages=saying("a"), max_tokens=9),
    ):
        assert create().model == server.core.stub.received[-1].lora_request.lora_name == "team/sql"
    assert server.post(GENERATE, model="team/sql", token_ids=[5], sampling_params={})["model"] == "team/sql"
    assert server.core.stub.received[-1].lora_request.lora_name == "team/sql"
    assert server.post("/tokenize", model="team/sql", prompt="a")["count"] == 1
    assert chosen(server, base.id) is None

    assert server.http.post(UNLOAD, json={"lora_name": "team/sql"}).status_code == 200
    assert server.http.post(UNLOAD, json={"lora_name": "team/sql"}).status_code == 404
    with pytest.raises(openai.NotFoundError, match="lists its adapters"):
        server.openai.chat.completions.create(model="team/sql", messages=saying("a"))


def test_new_weights_get_a_new_id_and_folder_and_the_old_go_with_their_last_reply(server, tmp_path):
    load(server, "a", write_adapter(tmp_path / "a"))
    old = chosen(server, "a")
    with server.open_stream(model="a", messages=saying("on ", repeat=30_000)) as stream:
        stream.recv(1)
        wait_until(lambda: server.metric("vllm:lora_requests_info", running_lora_adapters="a", max_lora="2"))
        write_adapter(tmp_path / "a", seed=1)
        assert "has already been loaded" in load(server, "a", tmp_path / "a").text
        assert load(server, "a", tmp_path / "a", load_inplace=True).status_code == 200
        new = chosen(server, "a")
        assert new.lora_int_id != old.lora_int_id
        assert Path(old.path).exists()
        assert new.path != old.path

    def is_swept():
        gc.collect()
        server.core.service.adapters.sweep()
        return not Path(old.path).exists()

    wait_until(is_swept)
    assert server.metric("vllm:lora_requests_info", running_lora_adapters="", waiting_lora_adapters="")


def test_the_original_may_vanish_and_a_vanished_copy_fails_only_its_own_requests(server, tmp_path):
    load(server, "a", write_adapter(tmp_path / "a"))
    load(server, "b", tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    shutil.rmtree(chosen(server, "a").path)
    refused = server.http.post(CHAT, json={"model": "a", "messages": saying("a")})
    assert (refused.status_code, "Load it again" in refused.text) == (404, True)
    assert chosen(server, "b")


def test_workers_on_other_machines_read_the_original(server, tmp_path, monkeypatch):
    monkeypatch.setattr(server.core.model.checkpoint.lora, "has_remote_workers", True)
    load(server, "a", write_adapter(tmp_path / "a"))
    assert chosen(server, "a").path == str(tmp_path / "a")
    salt = server.core.stub.received[-1].cache_salt
    write_adapter(tmp_path / "a", r=8)
    assert server.http.post(CHAT, json={"model": "a", "messages": saying("a")}).status_code == 404
    load(server, "a", tmp_path / "a", load_inplace=True)
    chosen(server, "a")
    assert server.core.stub.received[-1].cache_salt != salt


@pytest.mark.parametrize(
    ("damage", "status", "cause"),
    [
        (shutil.rmtree, 404, "no adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), 404, "no adapter_model"),
        (lambda folder: (folder / "adapter_config.json").write_text("[]"), 400, "Can't load"),
        (lambda folder: write_adapter(folder, r=64), 400, "max_lora_rank"),
        (lambda folder: write_adapter(folder, use_dora=True), 400, "DoRA"),
    ],
)
def test_a_bad_adapter_is_refused_with_its_cause(server, tmp_path, damage, status, cause):
    damage(Path(write_adapter(tmp_path / "a")))
    refused = load(server, "a", tmp_path / "a")
    assert (refused.status_code, cause in refused.json()["error"]["message"]) == (status, True)
    assert len(server.openai.models.list().data) == 1


def test_one_that_the_engine_refuses_does_not_replace_the_loaded_one(server, tmp_path):
    load(server, "a", write_adapter(tmp_path / "a"))
    before = chosen(server, "a")
    server.core.stub.controls.refusals["add_lora"] = "The sizes differ"
    assert "The sizes differ" in load(server, "a", tmp_path / "a", load_inplace=True).text
    assert server.core.stub.controls.calls[-1][0] == "remove_lora"
    assert chosen(server, "a") == before


@pytest.mark.parametrize("name", ["", "a,b", " a", "a\nb", "x" * 257, "HuggingFaceTB/SmolLM3-3B"])
def test_a_name_must_suit_a_metric_and_be_free(server, tmp_path, name):
    assert load(server, name, write_adapter(tmp_path / "a")).json()["error"]["param"] == "lora_name"


@pytest.mark.parametrize("path", [LOAD, UNLOAD])
def test_the_routes_need_the_switch_and_an_admin_key(server, monkeypatch, path):
    assert server.http.post(path, json={}, headers=PLAIN).json()["error"]["code"] == "admin_key_required"
    monkeypatch.delenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in server.http.post(path, json={}).text


def test_a_server_without_lora_names_the_flag(hermes, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    assert "--enable-lora" in load(hermes, "a", "/a").text
    assert "vllm:lora_requests_info" not in hermes.http.get("/metrics").text


def test_the_flag_takes_vllms_forms(monkeypatch):
    as_json = json.dumps({"name": "b", "path": "/b", "base_model_name": "m"})
    settings, _ = parse_serve_flags(["m", "--lora-modules", "a=/x=1,2", "", as_json])
    assert [(each.name, each.path) for each in settings.lora_modules] == [("a", "/x=1,2"), ("b", "/b")]
    for wrong in (["a"], ["a=/a", "a=/b"], ['{"name": "a"}'], ["{a"]):
        with pytest.raises(StartupError, match="--lora-modules"):
            parse_serve_flags(["m", "--lora-modules", *wrong])
    for variable in ("a=/a b=/b", f'[{{"name": "a", "path": "/a"}}, {as_json}]'):
        monkeypatch.setenv("PREFRONTAL_LORA_MODULES", variable)
        assert [each.name for each in parse_serve_flags(["m"])[0].lora_modules] == ["a", "b"]


def test_engines_whose_experts_share_tokens_get_all_adapters_in_one_order(server, tmp_path, monkeypatch):
    service, calls = server.core.service, server.core.stub.controls.calls
    checkpoint, engine = server.core.model.checkpoint, service.serving()[1]
    loader = Loader(service.adapters, checkpoint, engine)
    modules = [LoraModule(name=name, path=write_adapter(tmp_path / name)) for name in ("z", "a")]
    on_loop(loader.load_all(modules))

    def restored():
        calls.clear()
        on_loop(loader.restore_slots())
        return [adapter[1] for method, adapter in calls if method == "add_lora"]

    assert restored() == []
    parallel = SimpleNamespace(data_parallel_size=2, is_moe_model=True, local_engines_only=False)
    monkeypatch.setattr(server.core.config, "parallel_config", parallel)
    monkeypatch.setattr(server.core.config, "lora_config", LoRAConfig(max_loras=2))
    monkeypatch.delenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    assert restored() == sorted(adapter.id for adapter in service.adapters.listed().values())
    monkeypatch.setattr(checkpoint.lora, "max_loras", 1)
    with pytest.raises(ApiError, match="Give --max-loras 2"):
        on_loop(loader.load_all(modules))
