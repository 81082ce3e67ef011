"""`lowtide report` on what `torch.profiler` exports."""

import gzip
import json

import pytest
import torch
from recordings import MIB, answer, fragmented, lowtide, peaks
from torch import nn

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def profiler():
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 8))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.randn(512, 256)).sum().backward()
        optimizer.step()

    options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as it:
        step(), step()
    return it


def test_a_trace_gives_the_profilers_own_peak_with_kinds_modules_and_lines(profiler, tmp_path):
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json.gz"))
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    peak = max(it["args"]["Total Allocated"] for it in events if it.get("name") == "[memory]")
    assert [peaks(it) for it in answer("report", path)["devices"]] == [(peak, peak)]
    shown = [line.split() for line in lowtide("report", path).stdout.splitlines()]
    sizes = {row[3].split(":")[0].split("/")[-1]: row[0] for row in shown if row[1:2] == ["MiB"]}
    assert (sizes["activations"], sizes["optimizer"], sizes["GELU_0"]) == ("4.0", "2.1", "2.0")
    assert [name for name in sizes if name.endswith(".py")] == ["test_report_profiler.py"]
    # It lacks the weights, so it can prove a no, but neither a yes nor a saving.
    assert [lowtide("fits", path, "--capacity", it).returncode for it in ("1MiB", "1GiB")] == [1, 2]
    assert "cannot be compared" in lowtide("report", fragmented().save(tmp_path / "a"), path).stdout


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_both_forms_of_a_memory_timeline_give_its_peak(profiler, tmp_path):
    paths = [tmp_path / "timeline.json", tmp_path / "timeline.raw.json.gz"]
    for path in paths:
        profiler.export_memory_timeline(str(path), "cpu")
    peak = max(map(sum, json.loads(paths[0].read_text())[1]))
    devices = answer("report", *paths)["devices"]
    assert [(it["device"], it["peak_active"]) for it in devices] == [("cpu", peak)] * 2
    assert any(
        "1.0 MiB" in it and "weights" in it
        for it in lowtide("report", paths[1]).stdout.splitlines()
    )


def test_the_allocators_totals_make_up_for_events_that_a_trace_lacks(tmp_path):
    def event(time, name, address, size, total):
        sizes = {"Bytes": size * MIB, "Total Allocated": total * MIB, "Total Reserved": 200 * MIB}
        place = {"Addr": address, "Device Type": 1, "Device Id": 1}
        return {"ph": "i", "name": name, "ts": time, "pid": 1, "tid": 1, "args": sizes | place}

    events = [
        event(1, "[memory]", 1, 10, 110),  # 100 MiB are older.
        event(2, "[memory]", 2, -90, 20),
        event(3, "[memory]", 3, 80, 100),
        event(4, "[memory]", 4, 95, 115),  # Another thread has freed the 80.
        event(5, "[OutOfMemory]", 0, 300, 115),
    ]
    (path := tmp_path / "trace.json").write_text(json.dumps(events[::-1]))
    [device] = answer("report", path)["devices"]
    assert (device["device"], *peaks(device)) == ("cuda:1", 115 * MIB, 200 * MIB)
    shown = lowtide("report", path).stdout
    assert "mid-run, with 100.0 MiB" in shown and "asked for 300.0 MiB" in shown
