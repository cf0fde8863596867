"""A real viewer process, and real browsers to look at it."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

from playwright.sync_api import sync_playwright

from tests.support import processes

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def viewer(*archives, opens_browser=False):
    """Yields its address."""
    command = [sys.executable, "-m", "trajstore", "view", *archives, "--port=0"]
    command += [] if opens_browser else ["--no-browser"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=processes.environment()
    ) as server:
        try:
            yield re.search(r"is at (\S+)", server.stdout.readline())[1]
        finally:
            server.send_signal(signal.SIGINT)


def _program(*names):
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    found = _program(os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:  # which has its own, if none is found
        yield playwright.chromium.launch(executable_path=found, args=_OFFLINE)


@contextlib.contextmanager
def firefox(folder):
    """Through Mozilla's own client, since Playwright needs a Firefox that it has patched."""
    from marionette_driver.marionette import Marionette

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"headless": True, "workspace": str(folder), "gecko_log": str(folder / "log")}
    options["prefs"] = {"network.dns.disabled": True}  # or it would call home
    client = Marionette("127.0.0.1", port, bin=_program("firefox-esr", "firefox"), **options)
    try:
        client.start_session()
        client.timeout.page_load = 20
        client.set_window_rect(width=1400, height=2000)
        yield client
    finally:
        client.cleanup()


def settle(page):
    """Wait until every panel has its answer."""
    is_done = "() => app.overview && !app.queued && !waiting().length && !lastStep.timer"
    page.wait_for_function(is_done, timeout=120_000)
