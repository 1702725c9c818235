"""The report in a real browser."""

import os
import shutil

import pytest
from helpers import ROOT, cli, event, measure, scripted, single
from playwright.sync_api import sync_playwright

import macbench

CHROME_ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", CHROME_ON_A_MAC))), None
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def visit():
    """Opens a page at phone width, and fails on any console error, request, dialog or sideways scroll."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=BROWSER, chromium_sandbox=os.geteuid() != 0 and not os.environ.get("CI")
        )

        def open_page(path):
            page, trouble = browser.new_page(viewport={"width": 390, "height": 800}), []
            page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
            page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("dialog", lambda dialog: trouble.append(dialog) or dialog.dismiss())
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]")
            assert not trouble and page.evaluate("document.documentElement.scrollWidth") <= 390
            assert page.locator("figure .bk-Figure").count() == page.locator("figure").count()
            return page

        yield open_page
        browser.close()


def test_each_kind_of_run_and_all_together(visit, metronome, powered, tmp_path):
    server, sizes = powered(metronome("--ttft-ms", 20, "--itl-ms", 5)), {"output_tokens": 20, "warmup": 0}
    runs = {
        "with 95% intervals": measure(
            kind="compare", url=[server.url, metronome().url], scenario="single", prompt_tokens=32, trials=2, **sizes
        ),
        "GPU clock": measure(kind="soak", url=server.url, duration=2, power="auto", **sizes),
        "per-user throughput": measure(
            kind="sweep", url=server.url, concurrency="1,2,4", requests=4, slo="ttft_p50=1s", **sizes
        ),
        "Power in a trial": measure(
            url=server.url, cache_hit="0,0.5", prompt_tokens=32, requests=10, power="auto", **sizes
        ),
    }
    folders = [macbench.load(summary["run_dir"]).path for summary in runs.values()]
    for title, folder in zip(runs, folders, strict=True):
        page = visit(folder / "report.html")
        assert page.locator("figure", has_text=title).count()
        assert page.locator("figure", has_text="custom power source").count() == page.locator("figure").count() * (
            title in ("GPU clock", "Power in a trial")
        )

    cli("report", ROOT / "results" / "example", *folders, "--output", tmp_path / "all.html")
    page = visit(tmp_path / "all.html")
    assert page.locator(".run:visible").count() == 5 and page.locator(".ranking tbody tr:visible").count() == 3
    page.select_option("[name=engine]", "mlx")
    assert (page.locator(".run:visible").count(), page.locator(".ranking .table:visible").count()) == (1, 0)
    page.select_option("[name=model]", "metronome")
    assert page.locator(".run:visible").count() == 0


def test_a_hostile_name_or_error_stays_text(visit):
    hostile = "</script><script>alert(1)</script><img src=x onerror=alert(2)>$$x$$"
    with scripted(lambda body: [event(error=hostile)], model=hostile) as (url, _):
        single(url=url, name=hostile)
    page = visit(macbench.load().path / "report.html")
    assert (
        hostile in page.inner_text(".findings")
        and hostile in page.inner_text(".brand")
        and not page.locator("img").count()
    )
