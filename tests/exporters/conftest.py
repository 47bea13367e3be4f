import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which a session scope would leak into other tests."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=not is_root
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """An offline page with a phone's viewport. An uncaught exception in it fails the test."""
    viewport = {"width": 360, "height": 640}
    with browser.new_context(offline=True, viewport=viewport, has_touch=True) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
