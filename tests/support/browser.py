"""A real browser, which fails the test if a page raises, breaks its policy or asks for anything but the dashboard."""

import contextlib
import re

from playwright.sync_api import expect, sync_playwright

from .world import PATIENCE, program

expect.set_options(timeout=PATIENCE * 1000)


def start_dashboard(project, *args):
    """Start a dashboard, and return its URL."""
    dashboard = project.start("dashboard", "--port", 0, *args)
    dashboard.wait_to_say("Dashboard: ")
    return re.search(r"http://\S+", dashboard.output)[0]


@contextlib.contextmanager
def new_page(**options):
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(**{"viewport": {"width": 1360, "height": 900}} | options)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on(
            "request", lambda it: it.url.startswith(("http://127.0.0.1:", "data:", "file:")) or faults.append(it.url)
        )
        try:
            yield page
        finally:
            browser.close()
    assert faults == []
