"""The HTML report in headless Chromium."""

import pickle
import shutil

import pytest
from recordings import Recording, fragmented, lowtide

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
playwright = pytest.importorskip("playwright.sync_api")
pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some files. The page must raise nothing and load nothing."""
    page, out, trouble = browser.new_page(), tmp_path / "report.html", []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url == out.as_uri() or trouble.append(request.url))

    def open_report(*files):
        assert lowtide("report", *files, "-o", out).returncode == 0
        page.goto(out.as_uri())
        return page

    yield open_report
    page.close()
    assert not trouble


def point(page, share):
    """The place on the chart that is `share` of the way along it."""
    box = page.locator("#chart").bounding_box()
    return box["x"] + 72 + share * (box["width"] - 84), box["y"] + box["height"] * 0.8


def rows(page, table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"table.{table} tbody tr").evaluate_all(cells)


def colour(page, share):
    read = """async ([x, y]) => {
        await new Promise(requestAnimationFrame);
        const canvas = document.getElementById("chart"), box = canvas.getBoundingClientRect();
        return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data];
    }"""
    return bytes(page.evaluate(read, point(page, share))[:3]).hex()


def test_the_page_opens_at_the_peak_and_follows_clicks_and_keys(show, tmp_path):
    page = show(fragmented().save(tmp_path / "step"))
    assert "240.0 MiB active, 420.0 MiB reserved" in page.inner_text("#headline")
    assert rows(page, "live") == [
        ["220.0 MiB", "92%", "1", "train.py:7 (loss)"],
        ["20.0 MiB", "8%", "1", "train.py:7 (make_batch)"],
    ]
    page.mouse.click(*point(page, 0.95))
    assert rows(page, "live") == [["20.0 MiB", "100%", "1", "train.py:7 (make_batch)"]]
    assert [row[:2] for row in rows(page, "gap")] == [
        ["220.0 MiB", "idle cache"],
        ["180.0 MiB", "split segments"],
        ["0 B", "other streams"],
        ["0 B", "rounding"],
    ]
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".moment").startswith("At the peak")
    page.select_option("#grouping", "kind")
    assert rows(page, "live") == [["240.0 MiB", "100%", "2", "active"]]


def test_dragging_zooms_and_a_button_zooms_out(show, tmp_path):
    recording = Recording().reserve(1000, 100)
    for size in [2] * 20 + [100] + [2] * 20:
        recording.alloc(1000, size).free(1000)
    page = show(recording.save(tmp_path / "step"))
    cached, active = "e2e6ec", "7f9cb3"
    assert (colour(page, 0.503), colour(page, 0.54)) == (active, cached)
    page.mouse.move(*point(page, 0.45))
    page.mouse.down()
    page.mouse.move(*point(page, 0.55))
    page.mouse.up()
    assert colour(page, 0.54) == active
    page.click("#reset")
    assert colour(page, 0.54) == cached


def test_several_files_are_overlaid_with_the_difference(show, tmp_path):
    after = Recording().grow(1000, 60).save(tmp_path / "after")
    page = show(fragmented().save(tmp_path / "before"), after)
    assert "180.0 MiB less active memory (-75%)" in page.inner_text("#headline")
    assert page.locator(".panel").count() == 2
    page.select_option("#axis", "time")
    page.click("#tabs button:last-child")
    assert page.locator(".panel h2").all_inner_texts() == [f"{after} (cuda:0)"]


def test_names_stay_text(show, tmp_path):
    name = '</script><!--<img src=x onerror="document.title=1">\u2028&amp;'
    page = show(fragmented(name).save(tmp_path / "<b>step"), fragmented().save(tmp_path / "b"))
    assert name in page.locator("table.live").first.text_content()
    assert "<b>step" in page.inner_text("#headline") and "<b>step" in page.title()
    assert page.locator("img, b").count() == 0


def test_a_snapshot_with_nothing_in_it_says_how_to_record(show, tmp_path):
    assert "_record_memory_history" in show(Recording().save(tmp_path / "a")).inner_text("#notes")


def test_one_spike_among_a_million_events_shows_and_can_be_clicked(show, tmp_path):
    recording = Recording().reserve(1000, 100).alloc(1000, 2).free(1000)
    start, *quiet = recording.events
    spike = recording.alloc(1000, 100, "spike").free(1000).events[-3:]
    events = [start, *quiet * 250_000, *spike, *quiet * 250_000]
    path = tmp_path / "long"
    path.write_bytes(pickle.dumps({**recording.snapshot(), "device_traces": [events]}))
    page = show(path)
    page.mouse.click(*point(page, 0.9))
    assert [row[0] for row in rows(page, "live")] == ["2.0 MiB"]
    assert colour(page, 0.5) == "7f9cb3"
    page.mouse.click(*point(page, 0.5))
    assert rows(page, "live") == [["100.0 MiB", "100%", "1", "train.py:7 (spike)"]]
