import pytest
from playwright.sync_api import expect

from tests.inspector.browser import launched

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launched() as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab that fails its test if a script throws, or if anything breaks the page's policy."""
    with browser.new_context(locale="en-US") as context:
        opened, faults = context.new_page(), []
        opened.requested = []
        opened.on("request", lambda request: opened.requested.append(request.url))
        opened.on("pageerror", lambda error: error.name == "AbortError" or faults.append(error))
        opened.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        yield opened
        assert faults == []
