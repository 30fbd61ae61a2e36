"""Settings whose effect only a real model can show, on SmolLM2's weights."""

import pytest
from playwright.sync_api import expect

from tests.support.adapters import write_adapter
from tests.support.server import Server, environment
from tests.support.templates import SMOLLM2, XML_TEMPLATE
from tests.system.model.lora.test_lora import LAYERS

pytestmark = pytest.mark.slow
QUESTION = "Why is the sea salty?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The template opens a think block, which this model has not learned to close."""
    adapter = write_adapter(tmp_path_factory.mktemp("adapters") / "noise", LAYERS, task_type="CAUSAL_LM")
    flags = ["--device", "cpu", "--max-model-len", 256, "--enable-lora", "--lora-modules", f"noise={adapter}"]
    with Server(SMOLLM2, *flags, *XML_TEMPLATE, env=environment(OMP_NUM_THREADS="1")) as server:
        yield server.wait_ready()


@pytest.fixture
def greedy(blank, server):
    blank.open(server.url).wait_ready().field("Temperature").fill("0")
    blank.field("Max tokens").fill("32")
    return blank


def test_an_adapter_changes_the_reply_and_none_changes_it_back(greedy):
    greedy.page.get_by_role("radio", name="Off").check()
    greedy.send(QUESTION)
    answers = [greedy.answer.text_content()]
    for adapter in ("noise", ""):
        greedy.field("Adapter").select_option(adapter)
        greedy.exchange(greedy.button("Regenerate").click)
        expect(greedy.reply.locator(".adapter")).to_have_text([f"Adapter: {adapter}"] if adapter else [])
        answers.append(greedy.answer.text_content())
    print(answers)
    assert all(answers)
    assert answers[0] == answers[2] != answers[1]


def test_a_budget_ends_the_reasoning_and_an_answer_follows(greedy):
    greedy.page.get_by_text("More", exact=True).click()
    greedy.field("Other fields").fill('{"min_tokens": 32}')
    reasonings = []
    for budget in (4, 12):
        greedy.button("New chat").click()
        greedy.field("Budget").fill(str(budget))
        greedy.send(QUESTION)
        print(greedy.reply.inner_text())
        assert f"({budget} reasoning)" in greedy.reply.locator(".figures").text_content()
        assert greedy.answer.text_content()
        assert "wrote no answer" not in greedy.reply.inner_text()
        reasonings.append(greedy.reasoning.text_content())
    assert reasonings[1].startswith(reasonings[0])
    assert len(reasonings[1]) > len(reasonings[0]) > 0
