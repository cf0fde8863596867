"""The viewer's own process, and its report, in a real Chromium."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import trajstore
from tests.support import arrays, browser
from trajstore._cli import main

pytestmark = pytest.mark.xdist_group("chromium")
HOSTILE = "<img src=x onerror=alert(1)></script>"
FRAMES = arrays.drifting(8, shapes={"a/kernel": (40, 30), f"{HOSTILE}/kernel": (600, 500)})
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "run.tar"
    with trajstore.Trajectory(path, "w") as run:
        for i, frame in enumerate(FRAMES):
            run.append(frame, str(5 * i), metrics={"loss": 9 - i, "val_loss": 10 - i, HOSTILE: 1})
    with trajstore.Trajectory(path, "a", "broken") as run:
        for value in (1, 1.1, np.nan):
            run.append({"w": np.full((2, 3), value)}, metrics={"loss": value})
    return path


@pytest.fixture(scope="module")
def address(archive):
    before = archive.read_bytes()
    with browser.viewer(archive) as address:
        yield address
    assert archive.read_bytes() == before


@contextlib.contextmanager
def opened(chromium, address, **options):
    """Fails on any script error, dialog, or request to another place."""
    page, problems = chromium.new_page(**options), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on(
        "request",
        lambda to: to.url.startswith((address, "data:", "blob:")) or problems.append(to.url),
    )
    page.goto(address)
    browser.settle(page)
    yield page
    page.close()
    assert not problems


def data(page, panel, trace=0):
    return page.evaluate(f"document.querySelector('#{panel} .js-plotly-plot').data[{trace}]")


def test_panels_show_the_archives_numbers(chromium, address, archive):
    run = trajstore.Trajectory(archive)
    with opened(chromium, address) as page:
        expect(page.locator("#doctor .note")).to_have_text("Nothing wrong found.")
        assert data(page, "curves")["y"] == [9 - i for i in range(8)]
        levels = data(page, "changes", 1)["z"][0][1:]
        np.testing.assert_allclose(levels, np.log10(run.stats()["update_ratio"][1:, 0]), atol=1e-3)
        np.testing.assert_allclose(data(page, "path")["x"], run.pca().coordinates[:, 0], 1e-6)
        np.testing.assert_allclose(
            np.sum(np.array(data(page, "histogram")["customdata"]), 0), 1, 1e-3
        )
        for row, one in enumerate(run.diff(0, -1).values(), 1):
            cell = page.locator(f"#difference tbody tr:nth-child({row}) td:nth-child(2)")
            expect(cell).to_have_text(f"{one.l2:.3g}")
        page.select_option("#tensor", index=1)
        page.fill("#row", "338")
        expect(page.locator("#rows output")).to_have_text("338 to 599 of 600")
        old, new = (frame[f"{HOSTILE}/kernel"][338:] for frame in FRAMES[::7])
        shown = page.inner_text("#image-delta .note").split()[-1]
        assert float(shown) == pytest.approx(np.sqrt(np.mean((new - old) ** 2)), 1e-3)
        assert HOSTILE in page.inner_text("#curves")


def test_keys_play_clicks_and_groups(chromium, address):
    with opened(chromium, address) as page:
        for key, label in (("Home", 0), ("ArrowRight", 5), ("ArrowRight", 10), ("ArrowLeft", 5)):
            page.keyboard.press(key)
            expect(page.locator("#image-b figcaption")).to_have_text(f"B: frame {label}")
        expect(page.locator(".legend").first).to_have_text("loss 8val_loss 9")
        page.keyboard.press("Space")
        expect(page.locator("#current")).to_have_text("frame 35")
        expect(page.locator("#play")).to_have_text("Play")
        page.fill("#base", "20")
        page.press("#base", "Enter")
        expect(page.locator("#difference .note")).to_have_text("frame 20 → frame 35")
        cells = page.locator("#changes .nsewdrag")
        box = cells.bounding_box()
        cells.click(
            position={"x": box["width"] * 3.5 / 8, "y": box["height"] * 0.75}, force=True, delay=50
        )
        expect(page.locator("#current")).to_have_text("frame 15")
        expect(page.locator("#tensor")).to_have_value(f"{HOSTILE}/kernel")
        page.select_option("#group", index=1)
        expect(page.locator("#image-b .note")).to_have_text("6 not finite")
        page.fill("#slider", "0")
        page.click("#findings button:has-text('non-finite')")
        expect(page.locator("#current")).to_have_text("frame 2")


def test_dark_and_narrow(chromium, address):
    with opened(
        chromium, address, color_scheme="dark", viewport={"width": 360, "height": 700}
    ) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)"


def test_follows_a_run_from_empty_and_through_a_restart(chromium, path):
    run = trajstore.Trajectory(path, "w")
    with browser.viewer(path) as address, opened(chromium, address) as page:
        expect(page.locator("#empty")).to_be_visible()
        for count, value in enumerate((1, 1.1, np.inf)):
            run.append({"w": np.full(3, value)})
            expect(page.locator("#image-b figcaption")).to_have_text(f"B: frame {count}")
        expect(page.locator("#findings")).to_contain_text("non-finite at frame 2, w")
        run.close()
        arrays.write(path, [{"other": np.ones(2)}])
        expect(page.locator("#tensor")).to_have_value("other")
        expect(page.locator("#doctor .note")).to_have_text("Nothing wrong found.")


def test_report_needs_no_server(chromium, archive, tmp_path, capsys):
    out = tmp_path / "report.html"
    assert main(["view", str(archive), "--html", str(out)]) == 0
    assert main(["view", str(archive), "--html", str(out)]) == 2
    assert main(["view", str(archive), "--html", str(archive), "--force"]) == 2
    with opened(chromium, out.as_uri(), offline=True) as page:
        assert data(page, "curves", 1)["y"] == [10 - i for i in range(8)]
        page.fill("#slider", "2")
        expect(page.locator("#image-b figcaption")).to_have_text(
            "B: frame 5, the nearest in this report"
        )
        expect(page.locator("#difference .note")).to_have_text("frame 0 → frame 5")


def test_server_is_local_and_read_only(address, archive, capsys):
    port = urlsplit(address).port

    def status(method, target, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, target, headers=headers)
            return connection.getresponse().status

    assert urlsplit(address).hostname == "127.0.0.1"
    assert status("GET", "/api/overview") == status("GET", "/", Host="localhost:1") == 200
    assert status("GET", "/api/overview", Host="localhost.example.com") == 400
    assert status("POST", "/api/overview") == 405 and status("GET", "/../run.tar") == 404
    for query in ("[", "7", '{"frame":99}', '{"frame":"x"}', '{"group":[]}', '{"group":"x"}'):
        assert status("GET", f"/api/values?q={query}") == 400
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", str(archive), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another with --port" in capsys.readouterr().err
