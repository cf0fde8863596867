"""A real viewer process, and real browsers to look at it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

from playwright.sync_api import sync_playwright

from tests.support import processes

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def viewer(*archives):
    """Yields its address."""
    command = [sys.executable, "-m", "trajstore", "view", *archives, "--no-browser", "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=processes.environment()
    ) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGINT)


@contextlib.contextmanager
def chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    found = next(filter(None, map(shutil.which, names)), None)  # or else Playwright's own
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=_OFFLINE)


@contextlib.contextmanager
def firefox():
    found = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
    options = {"channel": "moz-firefox", "executable_path": found} if found else {}
    with sync_playwright() as playwright:
        yield playwright.firefox.launch(**options)


def settle(page):
    """Wait until every panel has its answer."""
    is_done = "() => app.overview && !app.queued && !waiting().length && !lastStep.timer"
    page.wait_for_function(is_done, timeout=120_000)
