import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.driver import REBOUND_NAME, Playground, card, chunk
from tests.playground.pace import paced
from tests.support.binaries import program

# Only a failing test waits this long.
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


# Playwright keeps an event loop running in this thread, so it must be gone before other tests run.
@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    flags = ["--disable-gpu", "--no-proxy-server", f"--host-resolver-rules=MAP {REBOUND_NAME} 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def blank(browser):
    """A tab that fails its test on a script error or a breach of the Content-Security-Policy."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    yield Playground(page)
    page.close()
    assert faults == []


@pytest.fixture
def playground(blank, hermes):
    return blank.open(hermes.url).wait_ready()


@pytest.fixture
def seeing(blank, hermes):
    """With a mocked card that takes images, and a mocked reply."""
    blank.list_models([card(hermes.model, input_modalities=["text", "image"])])
    blank.answer_with(chunk(content="Grey."), "[DONE]")
    return blank.open(hermes.url).wait_ready()


@pytest.fixture
def allow(hermes):
    """With this, the engine runs only the steps that the test allows."""
    with paced(hermes) as allow:
        yield allow
