"""The HTML report, in a real browser."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright
from support.graphs import MOBILENET, RESNET, Graph

from convopt.reports.text import duration
from convopt.targets import find_target
from convopt.targets.files import as_toml

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")

V4 = find_target("x86-64-v4")
BF16 = replace(V4, features=(*V4.features, "avx512bf16"))
HOSTILE = "</script><script>document.title = 'run'</script><img src=x> {{ 7 * 7 }} $x^$ <!--"


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def report(tab, tmp_path, convopt_command):
    """Opens a command's page and returns it with the command's JSON. It may fetch nothing."""
    path, events = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: events.append(request.url),
        "pageerror": lambda error: events.append(error),
        "console": lambda message: events.append(message.text),  # as for a fetch that was refused
    }

    def open_page(model, *options, command="inspect", width=1280):
        onnx.save(model, tmp_path / "model.onnx")
        line = command, tmp_path / "model.onnx", *options, "--html", path, "--json"
        record = json.loads(convopt_command(*line))
        tab.set_viewport_size({"width": width, "height": 700})
        tab.goto(path.as_uri())
        return tab, record

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert events == [path.as_uri()]


def column(page, field):
    """The text of each row's cell in a column."""
    return page.evaluate(
        """field => {
            const place = document.querySelector(`th[data-field=${field}]`).cellIndex;
            const lines = [...document.querySelectorAll(".layer")];
            return lines.map(line => line.cells[place].textContent);
        }""",
        field,
    )


def names(page):
    return page.locator(".layer .name").all_text_contents()


@pytest.mark.thorough
def test_a_float_model_sorts_searches_and_explains_itself(report):
    model = onnx.load(MOBILENET)
    model.graph.node[0].name = HOSTILE
    page, record = report(model, "--target", "x86-64-v3")
    layers = record["layers"]
    assert page.title().startswith("model.onnx")
    assert names(page) == [layer["name"] for layer in layers]
    assert page.locator("#total").inner_text() == duration(record["estimated_seconds"])
    costliest = max(layers, key=lambda layer: layer["share"])
    assert page.locator("#costliest .name").first.text_content() == costliest["name"]

    steps = [layer["step"] for layer in layers]
    sizes = [steps.count(step) for step in dict.fromkeys(steps) if steps.count(step) > 1]
    assert sizes
    assert [chain.locator(".layer").count() for chain in page.locator(".chain").all()] == sizes

    page.evaluate("document.querySelectorAll('.toggle').forEach(toggle => toggle.click())")
    times = [
        time for time, x in zip(column(page, "seconds"), layers, strict=True) if x["candidates"]
    ]
    assert page.locator(".chosen .number").all_text_contents() == times
    assert "needs a 1x1 window" in page.locator(".details").first.inner_text()
    page.locator(".details .copy").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == HOSTILE

    shares = {layer["name"]: layer["share"] for layer in layers}
    for descending in (True, False):
        page.get_by_role("button", name="est. time").click()
        assert [shares[name] for name in names(page)] == sorted(shares.values(), reverse=descending)

    page.get_by_label("Search").fill(folded := layers[1]["fused_nodes"][0])
    assert names(page) == [layers[1]["name"]]
    assert f"includes {folded}" in page.locator(".layer").inner_text()
    page.locator("#time-chart .mark").first.click()  # whose row the search has hidden
    assert page.locator(":focus").get_attribute("aria-label") == HOSTILE


@pytest.mark.thorough
def test_a_mixed_int8_model_has_a_roof_for_each_precision(report):
    graph = Graph()

    def quantised(x):
        return graph.DequantizeLinear(
            graph.QuantizeLinear(x, 0.05, np.uint8(128)), 0.05, np.uint8(128)
        )

    weights = graph.DequantizeLinear(graph.normal(32, 32, 1, 1, scale=30).astype(np.int8), 0.01)
    x = quantised(graph.Conv(quantised(graph.input(1, 32, 32, 32)), weights, name="narrow"))
    graph.conv(x, 32, 32, name="wide")
    page, record = report(graph.model(), "--target", "cortex-a76", "--threads", 1)
    assert "1 int8" in page.locator("#precisions").inner_text()
    page.get_by_label("precision", exact=True).select_option("int8")
    assert (names(page), column(page, "precision")) == (["narrow"], ["int8"])

    roofs = page.evaluate("data.roofline.roofs")
    peak = record["machine"]["multiply_rate"]  # A dot product takes four bytes to a lane.
    assert {roof["text"].split(":")[0]: roof["rate"] for roof in roofs} == {
        "int8": 4 * peak,
        "float32": peak,
    }
    assert page.locator(".roof").count() == 2
    assert "Winograd" in page.locator("figure:has(#roofline-chart)").inner_text()
    point = page.locator("#roofline-chart [aria-label^=narrow]")
    point.hover()
    assert page.locator("#tip").inner_text().startswith("narrow\nConv 1x1")
    point.click()
    assert page.locator(".open .name").inner_text() == "narrow"


def test_a_budgeted_model_shows_its_error_and_its_variants(report, tmp_path):
    graph = Graph()
    graph.conv(graph.input(1, 32, 24, 24), 32, 32)
    np.save(tmp_path / "inputs.npy", graph.normal(12, 32, 24, 24))
    budget = "--max-error", 0.2, "--calibration", tmp_path / "inputs.npy"
    (target := tmp_path / "bf16.toml").write_text(as_toml(BF16))
    page, record = report(graph.model(), "--target", target, "--cost-model", "energy", *budget)
    (layer,) = record["layers"]
    assert column(page, "precision") == [layer["precision"]] != ["float32"]
    assert page.locator("#error-chart [aria-label^='this schedule, measured']").count() == 1
    page.locator(".toggle").click()
    assert "within the error budget" in page.locator(".details").inner_text()
    assert page.locator(".chosen .number").all_text_contents() == column(page, "energy")


def test_each_trade_off_names_its_options(report, convopt_command, tmp_path):
    page, _ = report(onnx.load(RESNET), "--target", "cortex-a55")
    point = page.locator("#front li").last
    options = point.locator("code").inner_text().split()
    line = "inspect", tmp_path / "model.onnx", "--target", "cortex-a55", *options, "--json"
    assert duration(json.loads(convopt_command(*line))["estimated_seconds"]) in point.inner_text()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "command", ["inspect", "bench --profile --tries 0 --seconds 0.01 --beside"]
)
def test_handed_over_layers_are_in_parts_and_unknown_is_not_free(command, report, monkeypatch):
    monkeypatch.setattr("convopt.compiler.pipeline.slower_than_onnxruntime", lambda *_: {})
    graph = Graph()
    x = graph.foreign(graph.foreign(graph.conv(graph.input(1, 8, 8, 8), 8, 8, name="conv")))
    graph.foreign(graph.Flatten(x, name="flat"))
    command, *options = command.split()
    page, record = report(graph.model(), *options, command=command)
    assert [part.locator(".layer").count() for part in page.locator(".part").all()] == [3, 2]
    assert (
        "2 Asinh (convopt has no such operator)" in page.locator(".whole-part").first.inner_text()
    )

    times = dict(zip(names(page), column(page, "seconds"), strict=True))
    expected = [part["measured_seconds"] for part in record["parts"]]
    expected = [duration(seconds) if command == "bench" else "unknown" for seconds in expected]
    assert [times["part 1"], times["part 2"]] == expected
    assert page.locator("#parts .number").all_text_contents() == expected
    assert times["flat"] == "free"
    if command == "bench":
        conv = record["layers"][0]
        assert times["conv"] == duration(conv["measured_seconds"])
        assert duration(conv["onnxruntime_seconds"]) in column(page, "onnxruntime")
    page.get_by_label("Show only").select_option("handed")
    assert len(names(page)) == 5


@pytest.mark.thorough
def test_a_long_model_is_usable_by_keyboard_at_400_pixels(report):
    graph = Graph()
    x = graph.conv(graph.input(1, 16, 16, 16), 16, 16, 5, name="/the/costliest/" * 6)
    x = graph.ReduceMean(x, axes=[2, 3], keepdims=0)
    for _ in range(200):
        x = graph.Softmax(x)
    page, record = report(graph.model(), "--strict", width=400)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    bars = page.locator("#time-chart .mark")
    assert bars.count() < 80
    assert min(bars.evaluate_all("bars => bars.map(bar => bar.getBBox().width)")) >= 5
    assert "cheaper" not in bars.first.get_attribute("aria-label")

    bars.first.focus()
    for key in ("ArrowRight", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".open .name").text_content() == record["layers"][0]["name"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    for key in ("/", *"softmax15", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".open .name").text_content() == "softmax150"

    page.get_by_label("Search").fill("")
    page.locator(".layer").last.scroll_into_view_if_needed()
    assert page.locator("th[data-field=name]").bounding_box()["y"] == 0
