"""The HTML report in headless Chromium."""

import gc
import json
import pickle
import shutil
import sys

import pytest
import torch
from lowtide import Budget, profile
from recordings import MIB, Recording, fragmented, lowtide

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
playwright = pytest.importorskip("playwright.sync_api")
pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since opening it takes longer than most of them."""
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens the report of some files. The page must raise nothing and load nothing."""
    out, trouble = tmp_path / "report.html", []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: message.type == "error" and trouble.append(message.text),
        "request": lambda request: request.url == out.as_uri() or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_report(*files):
        assert lowtide("report", *files, "-o", out).returncode == 0
        tab.goto(out.as_uri())
        return tab

    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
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


def written(page):
    """The texts on the chart."""
    read = """() => {
        const texts = [];
        chart.pen.fillText = (text) => texts.push(text);
        chart.draw();
        return texts;
    }"""
    return set(page.evaluate(read))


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
    assert page.inner_text("#headline").startswith("Compared with before, after needs")
    assert "after: peak 60.0 MiB" in page.inner_text("#legend")
    titles = {"memory", "share of each recording's events", "peak 240.0 MiB", "peak 60.0 MiB"}
    assert titles <= written(page)
    page.select_option("#axis", "time")
    page.click("#tabs button:last-child")
    assert page.locator(".panel h2").all_inner_texts() == [f"{after} (cuda:0)"]


def test_files_of_one_name_keep_their_folders(show, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    page = show(*(fragmented().save(tmp_path / folder / "step") for folder in "ab"))
    tabs = ["Overlay", "a/step (cuda:0)", "b/step (cuda:0)"]
    assert page.locator("#tabs button").all_inner_texts() == tabs


def test_the_page_opens_at_the_fatal_request_and_lists_every_failed_one(show, tmp_path):
    recording = Recording().reserve(0, 100).alloc(0, 90, "warm_up").refuse(30, "retried").free(0)
    recording.alloc(0, 30, "retried")
    for size in range(200, 223):
        recording.refuse(size, "probe")
    stack = [("model.py", "attend"), ("train.py", "main")]
    page = show(recording.alloc(30, 10, "batch").refuse(70, stack).free(0).save(tmp_path / "a"))
    assert "40.0 MiB active" in page.inner_text(".moment")
    assert "70.0 MiB" in page.inner_text(".refused") and "(main)" in page.inner_text(".refused")
    failures = rows(page, "failures")
    assert [row[0] for row in failures] == [f"{n}.0 MiB" for n in (70, *range(222, 199, -1), 30)]
    assert [row[4] for row in failures] == ["no"] * 24 + ["yes"]
    page.locator("table.failures button").last.click()
    assert rows(page, "live") == [["90.0 MiB", "100%", "1", "train.py:7 (warm_up)"]]
    page.click("#to-fatal")
    assert [row[0] for row in rows(page, "live")] == ["30.0 MiB", "10.0 MiB"]


def test_a_request_that_was_granted_on_a_second_try_is_not_fatal(show, tmp_path):
    recording = Recording().grow(0, 90, "first").refuse(30, "second").free(0)
    page = show(recording.alloc(0, 30, "second").save(tmp_path / "a"))
    assert "out of memory" not in page.inner_text("#headline")
    assert page.inner_text(".moment").startswith("At the peak")
    assert len(rows(page, "failures")) == 1 and page.locator("#to-fatal").is_hidden()


def test_a_request_that_only_the_next_batch_repeats_is_fatal(show, tmp_path):
    recording = Recording().reserve(0, 100).alloc(0, 40, "layer").alloc(40, 40, "layer")
    page = show(
        recording.refuse(40, "layer").free(0).free(40).alloc(0, 40, "layer").save(tmp_path / "a")
    )
    assert "out of memory" in page.inner_text("#headline")
    assert [row[4] for row in rows(page, "failures")] == ["no"]


def test_a_long_table_says_what_is_left_and_shows_it_all(show, tmp_path):
    recording = Recording().reserve(0, 1000)
    for index in range(400):
        recording.alloc(2 * index, 2, f"layer_{index}")
    page = show(recording.save(tmp_path / "a"))
    for table in ("live", "usage"):
        more = page.locator(f"table.{table} + button")
        for offer in ("Show 300 more of 390", "Show 90 more"):
            assert more.inner_text() == offer
            more.click()
        assert page.locator(f"table.{table} tbody tr").count() == 400 and more.count() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the allocator hook needs Linux")
def test_the_page_of_a_profile_shows_what_the_budget_did(show, tmp_path):
    net = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(16)))
    gc.collect()
    with profile() as earlier:
        x = torch.ones(MIB // 4, requires_grad=True)
    # Other tests' tensors count too.
    budget = Budget(earlier.peak_active + 11 * MIB)
    with profile() as recording, budget.attach(net):
        net(x).sum().backward()
    recording.save(tmp_path / "run")
    page, step = show(tmp_path / "run"), budget.last.as_dict()
    limit, plain = (page.evaluate("bytes", step[it]) for it in ("limit_bytes", "plain_peak_bytes"))
    figures = dict(it.split("\n") for it in page.locator(".figures div").all_inner_texts())
    assert figures["limit"] == f"{limit}, total" and figures["peak"].endswith(f"({plain})")
    assert figures["recomputed"] == f"{step['recomputed_ops']} ops"
    assert {f"limit {limit}", f"plain peak {plain}"} <= written(page)
    [[size, _, count, line]] = rows(page, "recomputed")
    assert (size, int(count)) == (f"{count}.0 MiB", step["recomputed_ops"]) and __file__ in line
    page.select_option("#grouping", "module")
    modules = {row[3] for row in rows(page, "recomputed")}
    assert len(modules) > 4 and modules <= set(map(str, range(16)))


@pytest.mark.skipif(sys.platform != "linux", reason="the allocator hook needs Linux")
def test_the_page_of_a_profile_shows_what_was_tiled(show, tmp_path):
    head, budget = torch.nn.Linear(8, 2048), Budget(extra="min")
    with profile() as recording:
        for count in (256, 512, 256):
            with budget:
                labels = torch.zeros(count, dtype=torch.long)
                torch.nn.functional.cross_entropy(head(torch.ones(count, 8)), labels).backward()
    assert budget.last.as_dict()["tiled_bytes"] == 2 * MIB
    recording.save(tmp_path / "run")
    page = show(tmp_path / "run")
    assert "tiled\nin 3 steps" in page.locator(".figures div").all_inner_texts()
    [[size, text]] = rows(page, "tiled")
    assert size == "4.0 MiB" and text.startswith("512 x 2048") and "test_page.py" in text
    assert text in str(recording)


def test_names_stay_text(show, tmp_path):
    name = '</script><!--<img src=x onerror="document.title=1">\u2028&amp;'
    events = [[0, "phase", 1], [1, "alloc", 0], [2, "refuse", 1]]
    trace = {"device": "cpu", "settings": name, "opening": 0, "segments": [], "events": events}
    trace["blocks"] = [[8, 8, None, 0, 0, "activations", 1, 1, 1, 0]] * 2
    budget = {"figures": [[name, name]], "marks": [[name, 8]], "tiled": [[8, name]]}
    file = {"format": "lowtide", "version": 1, "origin": "profile", "notes": [name]}
    file |= {"names": ["", name], "stacks": [[[1, 7, 1]]], "traces": [trace]}
    file["budget"] = {"device": "cpu", "steps": 1, **budget}
    (path := tmp_path / "<b>step").write_text(json.dumps(file))
    page = show(path, fragmented(name).save(tmp_path / "b"))
    for part in ("table.live", "table.failures", "table.tiled", ".refused", ".figures"):
        assert all(name in text for text in page.locator(part).all_text_contents() or [""])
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
