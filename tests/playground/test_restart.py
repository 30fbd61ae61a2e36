"""The engine dies during a stream, under the real supervisor."""

import re

import pytest
from playwright.sync_api import expect

from tests.playground.driver import PHONE
from tests.playground.pace import paced
from tests.support.client import wait_until
from tests.support.replay import say
from tests.support.supervised_server import SupervisedServer

pytestmark = pytest.mark.slow
WRITTEN = "One two three four 🦩 five six"


@pytest.fixture
def server():
    with SupervisedServer() as server:
        yield server


@pytest.fixture
def interrupted(blank, server):
    """Three tokens of a reply have come. The next engine loads until the test lets it finish."""
    blank.open(server.url).wait_ready()
    server.may_load.clear()
    with paced(server) as allow:
        blank.start(say(WRITTEN))
        allow(3)
        expect(blank.answer).to_have_text("One two three")
        server.kill_after(0)
    wait_until(lambda: not server.is_ready())
    return blank


def test_the_reply_goes_on_where_it_was(interrupted, server):
    expect(interrupted.button("Stop")).to_be_visible()
    server.may_load.set()
    interrupted.wait_done()
    assert server.restarts == 1
    assert "".join(interrupted.answer.locator(".token").all_text_contents()) == WRITTEN
    expect(interrupted.page.locator(":is(.error, .warning):visible")).to_have_count(0)
    assert interrupted.send("And?")["messages"][1]["content"] == WRITTEN


def test_the_wait_is_explained_beside_the_reply_and_left_out_of_its_speed(interrupted, server):
    interrupted.page.set_viewport_size(PHONE)
    line = interrupted.reply.get_by_role("status")
    expect(line).to_have_text("The engine is restarting. The reply will go on.")
    expect(line).to_be_in_viewport(ratio=1)
    expect(interrupted.status).to_have_text("The engine is being restarted.")
    expect(interrupted.status).not_to_have_class("ready")

    # To the page the restart takes an hour, which would bring the speed down to 0.0.
    interrupted.skip_an_hour()
    server.may_load.set()
    interrupted.wait_done()
    expect(line).to_be_hidden()
    figures = interrupted.wait_ready().reply.locator(".figures").text_content()
    assert re.search(r"paused 3\d{3}\.\d s", figures)
    assert " 0.0 tokens/s" not in figures


def test_the_wait_can_be_stopped_and_the_page_sees_the_engine_return(interrupted, server):
    interrupted.button("Stop").click()
    expect(interrupted.reply).to_contain_text("Stopped.")
    expect(interrupted.status).not_to_have_class("ready")
    server.may_load.set()
    assert interrupted.wait_ready().send("And?")["messages"][1]["content"] == "One two three"
