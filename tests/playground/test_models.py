"""What the page makes of the cards of /v1/models, which are mocked."""

import pytest
from playwright.sync_api import expect

from tests.playground.driver import CHAT, card, chunk

pytestmark = pytest.mark.slow
SQL = "<i>team/sql</i>"


def test_an_adapter_is_chosen_by_its_id_and_named_in_its_reply(blank, hermes):
    blank.list_models([card("base"), card("alias"), card(SQL, parent="base"), card("poems", parent="base")])
    blank.answer_with(chunk(content="Done."), "[DONE]")
    menu = blank.open(hermes.url).wait_ready().field("Adapter")
    expect(menu.locator("option")).to_have_text(["None", SQL, "poems"])
    assert blank.send("Hi")["model"] == "base"
    menu.select_option(SQL)
    assert blank.send("Hi")["model"] == SQL
    expect(blank.turns.locator(".adapter")).to_have_text([f"Adapter: {SQL}"])
    blank.page.reload()
    expect(menu).to_have_value(SQL)


def test_adapters_come_and_go_and_no_other_model_answers_for_one(blank, hermes):
    cards = [card(hermes.model)]
    menu = blank.list_models(cards).open(hermes.url).wait_ready().field("Adapter")
    expect(menu).to_be_hidden()
    cards.append(card("poems", parent=hermes.model))
    blank.page.evaluate("dispatchEvent(new Event('focus'))")
    menu.select_option("poems")

    cards.pop()
    with blank.page.expect_response(CHAT) as answered:
        blank.start("Keep me")
    assert answered.value.status == 404
    expect(blank.problem).to_contain_text("'poems'")
    expect(menu.locator(":checked")).to_have_text("poems (not loaded)")
    expect(blank.message).to_have_value("Keep me")
    menu.select_option("")
    expect(menu).to_be_hidden()
    assert blank.send("Hi")["model"] == hermes.model


def test_a_model_that_cannot_chat_says_so(blank, hermes):
    blank.list_models([card("minilm", tasks=["embed", "score"], family=None)]).open(hermes.url)
    expect(blank.status).to_have_text("minilm · 4,096 tokens")
    expect(blank.page.get_by_role("heading", name="This model can't chat")).to_be_visible()
    expect(blank.page.locator("#tasks")).to_have_text("embed, score")
    expect(blank.page.locator(":is(button, textarea):visible")).to_have_count(0)
