"""The page against servers that really see, hold an adapter or pool. Nothing is mocked but the engine."""

import pytest
from playwright.sync_api import expect

from tests.conftest import local_server
from tests.media.support import VISION
from tests.playground.test_images import pick, picture
from tests.support.adapters import write_adapter
from tests.support.operated import operated_server
from tests.support.pooling import pooling_server

pytestmark = pytest.mark.slow


def test_an_attached_image_reaches_the_engine(blank):
    with local_server(**VISION) as server:
        pick(blank.open(server.url).wait_ready(), picture("a.png"))
        expect(blank.field("Attached images").locator("img")).to_have_count(1)
        blank.send("What is this?")
        assert len(server.core.stub.received[-1].mm_features) == 1


def test_an_image_that_only_the_server_finds_damaged_is_named(blank):
    whole = picture("cut.jpeg", (800, 800))
    with local_server(**VISION) as server:
        cut = whole | {"buffer": whole["buffer"][: len(whole["buffer"]) // 2]}
        pick(blank.open(server.url).wait_ready(), picture("good.png"), cut)
        expect(blank.field("Attached images").locator("img")).to_have_count(2)
        for act in (blank.button("Preview prompt").click, lambda: blank.start("What is this?")):
            with blank.page.expect_response(lambda response: response.status == 400):
                act()
            expect(blank.problem).to_contain_text("cut.jpeg is an image that is damaged")


def test_a_loaded_adapter_is_offered_and_reaches_the_engine(blank, tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with operated_server(tmp_path_factory) as server:
        adapter = {"lora_name": "poems", "lora_path": write_adapter(tmp_path / "poems")}
        server.http.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
        blank.page.set_extra_http_headers({"authorization": server.http.headers["authorization"]})
        blank.open(server.url).wait_ready().field("Adapter").select_option("poems")
        blank.send("Hi")
        assert server.core.stub.received[-1].lora_request.lora_name.startswith("poems")


def test_a_pooling_model_says_what_it_can_do(blank):
    with pooling_server("embedder") as server:
        blank.open(server.url)
        expect(blank.page.locator("#tasks")).to_have_text("embed")
