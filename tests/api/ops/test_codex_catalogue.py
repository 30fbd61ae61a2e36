"""Codex's form of the model list. `tests/system/clients` has the real Codex read it."""

import copy
from types import SimpleNamespace

import pytest

from app.api.ops.codex_catalogue import codex_catalogue
from app.generation.served_model import ServedModel
from app.settings import Settings
from tests.conftest import local_server
from tests.support.templates import template_path

CATALOGUE = "/v1/models?client_version=0.177.3"


def entry_of(model, context=32768, **settings):
    return codex_catalogue(model, [], context, Settings(**settings)).models[0]


def levels(entry):
    return {each.effort: each.description for each in entry.supported_reasoning_levels}


def changed(model, **attributes) -> ServedModel:
    model = copy.copy(model)
    vars(model).update(attributes)
    return model


def test_each_name_has_an_entry_with_the_context(keyed):
    entries = keyed.http.get(CATALOGUE).json()["models"]
    assert [(each["slug"], each["priority"]) for each in entries] == [("pilot", 0), ("harbour", 1)]
    for entry in entries:
        assert entry["context_window"] == entry["max_context_window"] == 32768
        assert (entry["apply_patch_tool_type"], entry["input_modalities"]) == ("freeform", ["text"])
        assert "*** Begin Patch" in entry["base_instructions"]
    assert keyed.http.get(CATALOGUE, headers={"authorization": ""}).status_code == 401


def test_the_plain_list_is_for_all_others(hermes):
    listed = hermes.http.get("/v1/models?limit=5").json()
    assert "models" not in listed and [card["id"] for card in listed["data"]] == [hermes.model]


@pytest.mark.parametrize("context", [2048, 16384, 32768, 131072, 262144, 2**20])
def test_the_threshold_leaves_room_for_a_dense_output_and_a_summary(hermes, context):
    entry = entry_of(hermes.core.model, context)
    room = context - entry.auto_compact_token_limit
    assert 3.9 * entry.truncation_policy.limit <= room <= context / 4


def test_efforts_that_are_budgets_follow_the_flags(hermes):
    model = hermes.core.model
    assert list(levels(entry_of(model))) == ["none", "minimal", "low", "medium", "high"]
    capped = levels(entry_of(model, max_thinking_tokens=1024))
    assert list(capped) == ["none", "minimal", "medium"] and "1,024" in capped["medium"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("template", "efforts"),
    [("harmony", ["low", "medium", "high"]), ("qwen2_5", []), ("llama3_1", [])],
)
def test_a_model_has_only_its_own_efforts(template, efforts):
    with local_server("--chat-template", template_path(template)) as server:
        assert list(levels(entry_of(server.core.model))) == efforts


def test_a_modality_that_codex_lacks_is_left_out(hermes):
    model = changed(hermes.core.model, media=SimpleNamespace(limits={"image": 4, "video": 1}))
    assert entry_of(model).input_modalities == ["text", "image"]


def test_a_model_without_a_template_is_left_out(hermes):
    model = changed(hermes.core.model, has_chat_template=False)
    assert codex_catalogue(model, [], 4096, Settings()).models == []
