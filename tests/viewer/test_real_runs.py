"""The page on sweeps, live runs, buckets and adapters, in a real browser."""

import numpy as np
import peft
import pytest
import torch
import transformers
from playwright.sync_api import expect

import trajstore
from tests.support import browser
from tests.viewer.test_page import chromium, has, opened, point  # noqa: F401
from trajstore._cli import main
from trajstore._viewer import layouts
from trajstore._viewer.session import ViewerSession

pytestmark = pytest.mark.xdist_group("browsers")


@pytest.fixture
def launched(chromium):  # noqa: F811
    return chromium


def weights(at):
    return {"w": np.full((30, 40), 1 + at / 100)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The last runs are the best. The first has no validation, and the fourth diverges."""
    path = tmp_path_factory.mktemp("sweep") / "sweep.tar"
    for number in range(12):
        with trajstore.Trajectory(path, "a", f"run{number}") as run:
            for epoch in range(0, 21, (1, 2, 5, 10)[number % 4]):
                loss = 3 * 10.0**epoch if number == 3 else 3 - epoch / 20 - number / 10
                metrics = {"loss": loss} | ({"val_loss": loss + 0.1} if number else {})
                run.append(weights(epoch), metrics=metrics, epoch=epoch, step=50 * epoch)
    return path


def test_a_sweep_lines_up_with_its_best_runs_first(launched, sweep):
    with browser.viewer(sweep) as address, opened(launched, address) as page:
        expect(page.locator("#runs tbody tr").first).to_contain_text("run11")
        has(page, runs="lowest val_loss", findings="loss spike in the run “run3”")
        expect(page.get_by_label("Draw run11")).to_be_checked()
        expect(page.locator("#run")).to_have_value("run11")
        expect(page.locator("#axis")).to_have_value("step")
        assert set(page.evaluate("current.shown.map((one) => one.curves.places.at(-1))")) == {1000}
        page.get_by_label("Draw run3").check()
        browser.settle(page)
        top = "() => { const { chart } = cards.get('loss'); return chart.y.back(chart.top); }"
        assert page.evaluate(top) < 10
        page.mouse.move(*point(page, "curves", 500, 2.5)), page.mouse.down()
        page.mouse.move(*point(page, "curves", 500, 1.5)), page.mouse.up()
        browser.settle(page)
        assert page.evaluate(top) == pytest.approx(2.5, abs=0.05)
        page.mouse.dblclick(*point(page, "curves", 500, 2))
        page.wait_for_timeout(600)
        assert list(page.evaluate("view")) == ["show"]
        page.select_option("#axis", "epoch")
        assert set(page.evaluate("current.shown.map((one) => one.curves.places.at(-1))")) == {20}
        before = page.locator("#slider").bounding_box()
        page.keyboard.press("Escape"), page.keyboard.press("Home")
        expect(page.locator("#live")).to_be_visible()
        assert page.locator("#slider").bounding_box() == before


def test_a_report_diffs_the_best_two_runs(launched, sweep, tmp_path):
    out = tmp_path / "report.html"
    assert main(["view", str(sweep), "--html", str(out)]) == 0
    with opened(launched, out.as_uri(), "#run=run11&arun=run10", offline=True) as page:
        has(page, difference="run10, frame 4 (the nearest in this report) → run11, frame 2")


def test_archives_come_and_go_and_rows_outlive_new_frames(launched, tmp_path):
    paths = [tmp_path / f"{name}.tar" for name in "abc"]
    with browser.viewer(*paths) as address, opened(launched, address) as page:
        has(page, trouble="no such archive")
        runs = [trajstore.Trajectory(one, "w") for one in paths]
        for loss, run in enumerate(runs):
            run.append(weights(0), metrics={"loss": loss + 1})
        has(page, runs="★ 1")
        expect(page.locator("#runs tbody tr")).to_have_count(3)
        (box := page.locator("#runs tbody input").nth(1).element_handle()).focus()
        runs[1].append(weights(1), metrics={"loss": 0.5})
        has(page, runs="★ 0.5")
        assert box.evaluate("(one) => one.isConnected && one === document.activeElement")
        for run in runs:
            run.close()
        paths[1].unlink()
        has(page, runs="★ 1")
        expect(page.locator("#runs tbody tr")).to_have_count(2)


def test_a_run_in_a_bucket_is_followed_with_its_logs(launched, bucket, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    source = weights(0)
    with trajstore.Recorder(bucket.url, source, period=3, storage_options=bucket.options) as own:
        bucket.open().close()  # which waits for the first frame
        with browser.viewer(bucket.url) as address, opened(launched, address) as page:
            for count in range(1, 7):
                source["w"] += 0.01
                own.log({"loss": 1 / count})
                if not count % 3:
                    has(page, image_b=f"B: frame {count}")
            drawn = page.evaluate("wholeLine(cards.get('loss').lines[0])")
    assert drawn == {"places": list(range(7)), "values": [None, *(1 / n for n in range(1, 7))]}


def test_adapters_of_a_model_with_llamas_names(launched, path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=12, **sizes)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=4))
    with trajstore.Trajectory(path, "w") as run, torch.no_grad():
        for _ in range(3):
            run.append(model)
            for one in (one for one in model.parameters() if one.requires_grad):
                one += 0.01 * torch.randn_like(one)
    with browser.viewer(path) as address, opened(launched, address) as page:
        has(page, tensor="lora_A", changes="unchanged layers folded away", difference="rank")
        expect(page.locator("#difference tbody tr")).to_have_count(24)
        shown = page.locator("#difference tbody td.name button").all_inner_texts()
        assert len(set(shown)) == 24 and max(map(len, shown)) <= 40
        labels = page.evaluate(
            "shortNames(overview.map.rows.map((i) => overview.map.layers[i]), 30)"
        )
        assert len(set(labels)) == 48 and "11.v_proj.lora_B" in labels[-1].replace("self_attn.", "")


def test_a_blow_up_and_the_tensors_own_controls(launched, path):
    with trajstore.Trajectory(path, "w") as run:
        for at, size in enumerate((1, 1.002, 400, 1e30)):
            own = {"a/kernel": np.full((20, 3, 40), size), "a/bias": np.array([at, 1.0])}
            own["a/bias"][1] = np.nan if at == 3 else 1
            run.append(own)
    small = {"viewport": {"width": 1400, "height": 600}}
    with browser.viewer(path) as address:
        with opened(launched, address, "#tensor=a/kernel", **small) as page:
            expect(page.locator("#tensor")).to_be_in_viewport()
        with opened(launched, address) as page:
            page.fill("#go-to", "[9, 1, :]"), page.press("#go-to", "Enter")
            assert page.evaluate("view.mark[0]") == 28
            page.fill("#frame", "x"), page.press("#frame", "Enter")
            page.keyboard.press("Escape"), page.keyboard.press("Home")
            expect(page.locator("#frame:valid")).to_have_value("0")
            page.mouse.click(*point(page, "changes", 3, 0))
            has(page, tensor="a/bias")


def test_branches_lie_after_their_fork_and_name_their_parent(path, tmp_path):
    with trajstore.Trajectory(path, "w", "main") as run:
        for at in range(5):
            run.append(weights(at))
        for archive in (path, other := tmp_path / "other.tar"):
            with trajstore.Trajectory(archive, "a", "branch", parent=run[3]) as branch:
                branch.append(weights(9))
    session = ViewerSession([str(path)])
    assert session.answer("curves", {"run": "branch"})["axes"]["frame"]["places"] == [4]
    (alone,) = ViewerSession([str(other)]).answer("runs", {})["runs"]
    assert alone["parent"] == {"run": None, "name": "another archive", "label": "3"}
    first, *_, last = ViewerSession([str(path), str(other)]).answer("runs", {})["runs"]
    assert last["parent"]["run"] == first["name"]


def test_a_steady_drift_is_inside_the_histogram(path):
    with trajstore.Trajectory(path, "w") as run:
        for at in range(30):
            run.append({"w": np.linspace(0, 0.01, 50) + at / 10})
    session = ViewerSession([str(path)])
    found = session.answer("histogram", {"run": "(unnamed)", "tensor": "w"})
    assert not np.array(found["shares"])[:, [0, -1]].any()


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("depthwise_conv2d/kernel", (3, 3, 32, 1), 2),
        ("conv2d_transpose/kernel", (3, 3, 8, 4), 2),
        ("deconv.weight", (4, 8, 3, 3), 1),
        ("depthwise.weight", (32, 1, 3, 3), 0),
    ],
)
def test_the_axis_of_the_filters(name, shape, axis):
    assert layouts.of(name, shape).axis == axis
