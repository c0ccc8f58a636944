"""A page in Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.needs import need

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def chromium(*switches):
    need(path := shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    options = {"executable_path": path, "args": [*QUIET, *switches]}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        yield browser


@contextlib.contextmanager
def open_page(url, **options):
    """It may raise no error, and may ask no other server for anything."""
    errors, asked = [], []
    with chromium() as browser:
        tab = browser.new_page(**options)
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(url)
        yield tab
    assert not errors and all(each.startswith(url) for each in asked), (errors, asked)
