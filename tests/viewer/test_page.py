"""The viewer's own process, and its report, in real browsers."""

import asyncio
import contextlib
import http.client
import pathlib
import socket
import threading
import time
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.utils import send_file

import trajstore
from tests.support import arrays, browser, quotas
from tests.support.training import small_model
from trajstore._cli import main

pytestmark = pytest.mark.xdist_group("browsers")
HOSTILE = "<img src=x onerror=alert(1)></script>"
SHAPES = {"embedding.weight": (50_000, 32), "conv/kernel": (3, 3, 4, 8), f"{HOSTILE}/bias": (100,)}
expect.set_options(timeout=20_000)


def history():
    """One row of the embedding moves in frame 15, and a NaN comes in frame 30."""
    (first,) = arrays.drifting(1, shapes=SHAPES)
    frames = [{name: one.copy() for name, one in first.items()} for _ in range(8)]
    for i, frame in enumerate(frames):
        frame["conv/kernel"] += np.float32(i / 1000)
        frame["embedding.weight"][31337, 7] += 45 * (i >= 3)
        frame["embedding.weight"][49_999, 31] = np.nan if i >= 6 else 0
        frame["steps"] = np.int64(61662 + 9 * i)
    return frames


FRAMES = history()


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "run.tar"
    with trajstore.Trajectory(path, "w", "base") as run:
        run.update_metadata({"lr": 0.1, "note": HOSTILE}, group=True)
        for i, frame in enumerate(FRAMES):
            metrics = {"train/loss": 9 - i, "eval/loss": 1 + (i - 2) ** 2, HOSTILE: 1}
            run.append(frame, str(5 * i), metrics=metrics | {f"m{n}": n for n in range(30)})
        with trajstore.Trajectory(path, "a", "retry", parent=run["10"]) as branch:
            branch.update_metadata({"lr": 0.01, "note": HOSTILE}, group=True)
            for i in (3, 4):
                frame = FRAMES[2] | {"conv/kernel": FRAMES[2]["conv/kernel"] + i}
                branch.append(frame, str(5 * i), metrics={"eval/loss": 1 / i})
    return path


@pytest.fixture(scope="module")
def address(archive):
    before = archive.read_bytes()
    with browser.viewer(archive) as address:
        yield address
    assert archive.read_bytes() == before


@contextlib.contextmanager
def opened(launched, address, view="", **options):
    """Fails on any script error, dialog, or request to another place."""
    page, problems = (
        launched.new_page(**{"viewport": {"width": 1400, "height": 1900}} | options),
        [],
    )
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on(
        "request",
        lambda to: (
            to.url.startswith((address.partition("?")[0], "data:")) or problems.append(to.url)
        ),
    )
    page.goto(address + view)
    browser.settle(page)
    yield page
    page.close()
    assert not problems


def has(page, **texts):
    """Each name is an element's id, with _ for -."""
    for name, text in texts.items():
        expect(page.locator(f"#{name.replace('_', '-')}")).to_contain_text(text)


def point(page, panel, x, y):
    """Where on the screen a chart has these values."""
    code = """(box, [x, y]) => {
      const { left, top } = box.getBoundingClientRect();
      return [left + box.chart.x(x), top + box.chart.y(y)];
    }"""
    browser.settle(page)
    return page.locator(f"#{panel} .chart").first.evaluate(code, [x, y])


def colors_near(page, panel, x, y):
    code = """({ chart }, [x, y]) => {
      const { data } = chart.pen.getImageData(chart.x(x) - 3, chart.y(y) - 3, 6, 6);
      const byte = (at) => data[at].toString(16).padStart(2, "0");
      const hex = (at) => `#${byte(at)}${byte(at + 1)}${byte(at + 2)}`;
      return Array.from({ length: 36 }, (_, i) => hex(4 * i));
    }"""
    browser.settle(page)
    found = page.locator(f"#{panel} .chart").first.evaluate(code, [x, y])
    names = ("card", "accent", "second", "odd", "still")
    return {name for name in names if page.evaluate("(name) => color(name)", name) in found}


def test_one_row_of_an_embedding_is_seen_and_found(chromium, address):
    with opened(chromium, address) as page:
        page.fill("#frame", "25")
        page.press("#frame", "Enter")
        has(
            page,
            image_delta="0 to 45 · RMS 0.03558 · mean 2.81e-5 · std 0.0356 · 1 changed (<0.1%)",
            difference="<0.1%",
        )
        has(page, image_b=f"to {FRAMES[5]['embedding.weight'].max():.4g}")
        assert "second" in colors_near(page, "image-delta", 7, 31337)
        assert colors_near(page, "image-delta", 7, 20000) == {"card"}
        page.mouse.move(*point(page, "image-delta", 7, 31337))
        has(page, tip="[31337, 7]")
        page.click("#items button:has-text('row 31337')")
        page.mouse.move(*point(page, "image-b", 8, 31338))
        has(page, tip=f"[31338, 8]A: {FRAMES[0]['embedding.weight'][31338, 8]!s}")
        page.keyboard.press("b")
        expect(page.locator("#frame")).to_have_value("10")
        page.go_back()
        has(page, image_b="B: frame 25")
        for typed, mark in (("12,345", [12345, -1]), (" [7, 31] ", [7, 31]), ("-1", [49999, -1])):
            page.fill("#go-to", typed)
            page.press("#go-to", "Enter")
            assert page.evaluate("view.mark") == mark
        page.fill("#go-to", "")
        page.keyboard.type("50000")
        page.press("#go-to", "Enter")
        assert "0 to 49999" in page.evaluate("$('#go-to').validationMessage")
        page.click("#zoom-whole")
        for _ in range(4):  # each click keeps to the largest change
            before = page.url
            page.mouse.click(*point(page, "image-delta", 7, 31337))
            page.wait_for_function("(before) => location.href !== before", arg=before)
        assert page.evaluate("[view.mark, view.zoom.slice(2)]") == [[31337, 7], [12, 7]]


@contextlib.contextmanager
def forwarded(port):
    """Another port that leads there, as `ssh -L` makes."""

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(connect, sock=listener):
            await asyncio.to_thread(ended.wait)

    listener, ended = socket.create_server(("127.0.0.1", 0)), threading.Event()
    own = listener.getsockname()[1]
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    try:
        yield f"http://localhost:{own}/"
    finally:
        ended.set()


def test_in_firefox_from_a_url_through_a_forwarded_port(archive, tmp_path):
    files = Request.application(lambda request: send_file(archive, request.environ))
    server = make_server("127.0.0.1", 0, files, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        far = stack.enter_context(browser.viewer(f"http://127.0.0.1:{server.port}/run.tar"))
        near = stack.enter_context(forwarded(urlsplit(far).port))
        page = stack.enter_context(browser.firefox(tmp_path))

        def until(selector, test):
            code = f"""const found = [...document.querySelectorAll(arguments[0])];
                return found.length && found.every((it) => {test})"""
            deadline = time.monotonic() + 30
            while not page.execute_script(code, [selector], sandbox=None):
                assert time.monotonic() < deadline, page.find_element("tag name", "body").text
                time.sleep(0.05)

        page.navigate(f"{near}{urlsplit(far).path[1:]}?{urlsplit(far).query}#frame=25")
        until("#image-delta .note", "it.textContent.startsWith('0 to 45 · RMS 0.03558')")
        until(".chart", "it.chart.x")
        page.find_element("css selector", "#items button").click()
        until("#image-delta .chart", "Math.round(it.chart.y.back(it.chart.top + 1)) === 31332")
        until("#values h2", "!it.textContent.includes('each pixel')")
        image = page.find_element("css selector", "#image-delta .chart")
        page.actions.sequence("pointer", "mouse").pointer_move(0, -6, origin=image).perform()
        until("#tip", "it.textContent.startsWith('[31337, ')")
        page.actions.sequence("key", "keys").send_keys("b").perform()
        until("#frame", "it.value === '10'")
        page.refresh()
        until("#image-b figcaption", "it.textContent === 'B: frame 10'")
        page.go_back()
        until("#image-b figcaption", "it.textContent === 'B: frame 25'")


def test_a_finding_leads_to_its_place_and_the_map_keeps_the_nan(chromium, address):
    with opened(chromium, address, "#frame=0&tensor=steps") as page:
        assert [colors_near(page, "changes", x, 0) for x in (25, 35)] == [{"still"}, {"odd"}]
        page.click("#findings button:has-text('non-finite')")
        has(page, image_a="A: frame 25", image_b="1 not finite", timeline="not finite")
        assert "odd" in colors_near(page, "image-b", 31, 49_999)
        assert page.evaluate("view.mark") == [49_999, 31]
        page.mouse.click(*point(page, "changes", 10, 1))
        has(page, tensor="conv/kernel", image_b="B: frame 10")


def test_scalars_are_exact_and_filters_have_their_own_index(chromium, address):
    with opened(chromium, address, "#tensor=steps&lag=1") as page:
        expect(page.locator("#images output")).to_have_text(["61716", "61725", "9"])
        page.mouse.move(*point(page, "timeline", 5, 61700))
        has(page, tip="frame 561671")
        page.keyboard.press("/")
        page.keyboard.type("CONV ker")
        page.keyboard.press("Enter")
        has(page, tree_note="1 of 4 tensors", values="a strip for each filter (axis 3)")
        page.fill("#go-to", "1, 2, 3, 7")
        page.press("#go-to", "Enter")
        browser.settle(page)
        middle = page.evaluate("""() => {
          const { left, right, top, bottom, box } = imageCharts.b;
          const { x, y } = box.getBoundingClientRect();
          const share = (i) => (view.mark[i] - picture.window[i] + 0.5) / picture.window[2 + i];
          return [x + left + share(1) * (right - left), y + top + share(0) * (bottom - top)];
        }""")
        page.mouse.move(*middle)
        a, b = (frame["conv/kernel"][1, 2, 3, 7] for frame in FRAMES[-2:])
        has(page, tip=f"[1, 2, 3, 7]A: {a!s}B: {b!s}")
        page.keyboard.press("Escape")
        page.keyboard.press("ArrowLeft")
        has(page, tip=f"B: {a!s}")


def test_runs_are_drawn_together_and_diffed_against_each_other(chromium, address, archive):
    base, retry = (trajstore.Trajectory(archive, group=name) for name in ("base", "retry"))
    with opened(chromium, address) as page:
        rows = page.locator("#runs tbody tr")
        expect(rows).to_contain_text(["retrybase, frame 10★ 0.25200.012", "base1100.18"])
        page.mouse.click(*point(page, "curves", 20, 0.25))
        has(page, parent="branched from base, frame 10", image_b="frame 20")
        page.select_option("#base-run", "base")
        page.fill("#base", "5")
        page.press("#base", "Enter")
        has(page, difference="base, frame 5 → retry, frame 20")
        page.click("#difference th button:text('l2')")
        expected = trajstore.diff(base["5"], retry["20"])["conv/kernel"].l2
        first = page.locator("#difference tbody tr").first
        expect(first).to_contain_text(f"conv/kernel{expected:.3g}")
        page.fill("#diff-search", "onerror")
        expect(page.locator("#difference tbody td.name")).to_have_text([f"{HOSTILE}/bias"])
        browser.settle(page)
        shown = page.inner_text("body")
        page.reload()
        browser.settle(page)
        assert page.inner_text("body") == shown
        paths = page.evaluate("overview.paths.flatMap((one) => one.x)")
        found = np.array(paths, float)
        assert np.isnan(found).tolist() == [False] * 6 + [True] * 2 + [False] * 2


def test_every_metric_is_reached_and_keys_step_and_play(chromium, address):
    with opened(chromium, address, "#show=") as page:
        assert "second" in colors_near(page, "curves", 10, 1)
        for key, label in (("Home", 0), ("ArrowRight", 5), ("ArrowRight", 10), ("ArrowLeft", 5)):
            page.keyboard.press(key)
            has(page, image_b=f"B: frame {label}")
        expect(page.locator("#curves .legend").first).to_have_text("train/loss 8eval/loss 2")
        page.keyboard.press("Space")
        expect(page.locator("#frame")).to_have_value("35")
        has(page, play="Play", curves=HOSTILE)
        page.click("#more-metrics")
        expect(page.locator("#curves .legend")).to_have_count(32)
        page.fill("#metric-search", "m29")
        expect(page.locator("#curves .legend")).to_have_text(["m29 29"])


def test_dark_narrow_and_a_link_to_what_is_not_there(chromium, address):
    options = {"color_scheme": "dark", "viewport": {"width": 360, "height": 700}}
    with opened(chromium, address, "#run=x&frame=y&tensor=z&zoom=1,[", **options) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)"
        assert all(f"“{one}”" in page.inner_text("#missing") for one in "xyz")


def test_follows_a_run_from_empty_and_through_restarts(chromium, path):
    run = trajstore.Trajectory(path, "w", "first")
    with browser.viewer(path) as address, opened(chromium, address) as page:
        has(page, empty="No frames yet")
        for count, value in enumerate((1, 1.1, np.inf)):
            run.append({"w": np.full(3, value)})
            has(page, image_b=f"B: frame {count}")
        has(page, findings="non-finite at frame 2, w")
        run.close()
        path.unlink()
        for name in ("second", "third"):
            arrays.write(path, [{name: np.ones(2)}], "a", group=name)
        has(page, tensor="second", doctor="Nothing wrong found", missing="“first” is not there")
        page.click("#tree button")
        page.click("#runs td:text('third')")
        with trajstore.Trajectory(path, "a", "third") as run:
            run.update_metadata({"rate": 0.125}, group=True)
        has(page, runs="0.125", tensor="third")


def test_report_needs_no_server(chromium, archive, tmp_path):
    out = tmp_path / "report.html"
    assert main(["view", str(archive), "--html", str(out)]) == 0
    assert main(["view", str(archive), "--html", str(out)]) == 2
    assert main(["view", str(archive), "--html", str(archive), "--force"]) == 2
    with opened(chromium, out.as_uri(), offline=True) as page:
        has(page, runs="retry", image_b="1 not finite")
        page.keyboard.press("b")
        expect(page.locator("#image-b figcaption")).to_have_text("B: frame 10")
        page.click("#findings button:has-text('non-finite')")
        expect(page.locator("#images figcaption")).to_have_text(
            ["A: frame 25", "B: frame 30", "B − A"]
        )
        page.reload()
        page.mouse.move(*point(page, "image-b", 31, 49_999))
        has(page, tip="[49999, 31]A: 0B: nan")
        page.go_back()
        has(page, image_b="B: frame 10")


def test_a_report_covers_the_groups_asked_for_and_marks_what_it_left_out(chromium, path):
    shapes = {f"layers.{n}.bias": (2,) for n in range(99)} | {"layers.99.weight": (2, 2), "z": (1,)}
    for group in ("mine", "secret"):
        arrays.write(path, arrays.drifting(20, shapes=shapes), "a", group=group)
    out = path.with_name("out.html")
    assert main(["view", f"{path}::mine", "--html", str(out)]) == 0
    assert "secret" not in out.read_text()
    with opened(chromium, out.as_uri(), "#frame=1") as page:
        has(page, tensor="layers.99.weight", tree_note="65 are in this report")
        has(page, image_b="frame 0 (the nearest in this report)")
        page.locator("#tree .left-out").first.click()
        has(page, values="This report leaves that tensor out.")


def test_links_reloads_and_forwarded_ports_keep_the_token(chromium, address):
    port = urlsplit(address).port

    @Request.application
    def forward(request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
            server.request("GET", request.full_path, headers={"Host": request.host})
            answer = server.getresponse()
            return Response(answer.read(), answer.status, answer.getheaders())

    tunnel = make_server("127.0.0.1", 0, forward, threaded=True)
    threading.Thread(target=tunnel.serve_forever, daemon=True).start()
    forwarded = address.replace(f"127.0.0.1:{port}", f"localhost:{tunnel.port}")
    with opened(chromium, forwarded) as page:
        page.evaluate("go({tensor: 'steps'})")
        page.reload()
        browser.settle(page)
        assert page.evaluate("[view.tensor, app.overview.runs.length]") == ["steps", 2]
        link = page.url
    with opened(chromium, link) as page:
        assert page.evaluate("[view.tensor, app.overview.runs.length]") == ["steps", 2]
    tunnel.shutdown()


def test_the_browsers_command_line_lacks_the_token(chromium, archive, tmp_path, monkeypatch):
    given, program = tmp_path / "given", tmp_path / "browser"
    program.write_text(f'#!/bin/sh\necho "$1" > {given}.new; mv {given}.new {given}\n')
    program.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(program))
    with browser.viewer(archive, opens_browser=True) as address:
        while not given.exists():
            time.sleep(0.05)
        first = given.read_text().strip()
        assert urlsplit(address).query not in first
        assert pathlib.Path(urlsplit(first).path).parent.stat().st_mode & 0o077 == 0
        (page := chromium.new_page()).goto(first)
        page.wait_for_url(f"{address}*")
        browser.settle(page)
        page.close()


def test_server_is_local_and_read_only(address, archive, capsys):
    port, right = urlsplit(address).port, urlsplit(address).query

    def status(method, target, token=right, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            joiner = "&" if "?" in target else "?"
            connection.request(method, target + joiner + token, headers=headers)
            return connection.getresponse().status

    assert urlsplit(address).hostname == "127.0.0.1"
    assert status("GET", "/api/runs") == status("GET", "/", Host="localhost:1") == 200
    assert status("GET", "/api/runs", Host="localhost.example.com") == 400
    for wrong in ("", "token=", right[:-1], f"{right}0", "token=%ff"):
        assert status("GET", "/", wrong) == status("GET", "/api/runs", wrong) == 403
    assert status("POST", "/api/runs") == 405 and status("GET", "/../run.tar") == 404
    frames = '{"a":["base",0],"b":%s}'
    for query in (
        "[",
        "7",
        "{}",
        *(frames % b for b in ('["base",99]', '["x",0]', "[[],0]", "[0,0]")),
    ):
        assert status("GET", f"/api/picture?q={query}") == 400
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", str(archive), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another with --port" in capsys.readouterr().err


def test_diff_can_show_the_effective_weights(chromium, keras, tmp_path):
    model = small_model(keras)
    (layer := model.layers[0]).enable_lora(2)
    with trajstore.Trajectory(path := tmp_path / "lora.tar", "w") as run:
        run.append(model)
        layer.lora_kernel_b.assign(layer.lora_kernel_b + 1)
        run.append(model)
    with browser.viewer(path) as address, opened(chromium, address) as page:
        has(page, difference="lora_kernel_b")
        page.check("#effective")
        expect(page.locator("#difference")).not_to_contain_text("lora_kernel_b")
        row = page.locator("#difference tbody tr", has_text=f"{layer.name}/kernel")
        shown = float(row.locator("td").nth(1).inner_text())
    update = keras.ops.matmul(layer.lora_kernel_a, layer.lora_kernel_b)
    assert shown == pytest.approx(np.linalg.norm(keras.ops.convert_to_numpy(update)), rel=0.01)


def test_it_shows_how_frames_are_stored_and_goes_on_while_they_fade(chromium, path):
    frames = quotas.walk(120)
    quotas.write(path, frames[:5], max_size=600_000)
    with browser.viewer(path) as address, opened(chromium, address) as page:
        has(page, stored="exact · quota: ")
        quotas.write(path, frames, "a", 5, max_size=600_000)
        has(page, stored=f"{120 - len(kept := quotas.steps(path))} frames dropped")
        page.fill("#frame", str(kept[1]))
        page.press("#frame", "Enter")
        has(page, stored="within a tolerance of")
        has(page, stored="of 600 kB used")
