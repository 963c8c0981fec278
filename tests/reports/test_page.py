"""The HTML report, in a real browser."""

import shutil

import onnx
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright
from support.graphs import RESNET

import convopt
from convopt.cli.main import main

HOSTILE = "</td><script>document.title = 'run'</script><img src=x> {{ 7 * 7 }} $x^$"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_sorts_opens_and_needs_nothing_else(tmp_path):
    model, path = onnx.load(RESNET), tmp_path / "report.html"
    model.graph.node[0].name = HOSTILE
    onnx.save(model, tmp_path / "model.onnx")
    CliRunner().invoke(
        main, ["inspect", str(tmp_path / "model.onnx"), "--html", str(path)], catch_exceptions=False
    )
    layers, events = convopt.compile(model).layers, []

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", events.append)
        page.goto(path.as_uri())
        names = page.locator(".layer button")
        assert names.all_text_contents() == [layer.name for layer in layers]
        assert page.title().startswith("model.onnx")
        assert page.locator("figure svg").count() == 4

        details = page.locator(".details").first
        assert not details.is_visible()
        names.first.click()
        assert details.locator(".chosen td").first.inner_text() == layers[0].algorithm
        assert "needs a 1x1 window" in details.inner_text()

        for descending in (True, False):
            page.get_by_role("button", name="est. time").click()
            seconds = {layer.name: layer.estimated_seconds or 0 for layer in layers}
            assert [seconds[name] for name in names.all_text_contents()] == sorted(
                seconds.values(), reverse=descending
            )
    assert events == [path.as_uri()]
