"""The page in Chromium. Any script error, blocked resource or request to another place fails the test."""

import anyio
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


def apart(function, *arguments):
    """Playwright keeps an event loop running in this thread."""
    with anyio.from_thread.start_blocking_portal() as portal:
        portal.call(function, *arguments)


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, serve):
    """It asks for ``serve`` so as to close before the server does."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(90_000)
    page.problems, page.requests_made = [], []
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.on("request", lambda request: page.requests_made.append(request.url))
    yield page
    page.close()
    assert page.problems == []
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in page.requests_made)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def visit(page, url, view, title):
    page.goto(f"{url}#{view}")
    expect(card(page, title)).to_be_visible()
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#problem")).to_be_hidden()


def refresh(page):
    """Do now what the page does every few seconds."""
    page.evaluate("update()")


def first_column(region):
    return region.locator("tbody td:first-child")
