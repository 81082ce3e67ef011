"""Time and memory of `lowtide report` and `lowtide fits` on snapshots of 100 MB.

    python benchmarks/snapshots.py [FOLDER]

The snapshots are made up, and kept in FOLDER if one is given. Needs Linux.
"""

import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lowtide._native import files
from playwright.sync_api import sync_playwright

MIB = 1 << 20
# Events, frames in a stack, and whether equal frames are one object. Each makes about 100 MB.
SHAPES = {
    "no stacks": (1_620_000, 0, True),
    "shared frames": (615_000, 50, True),
    "unshared frames": (146_000, 20, False),
}


def trace(n_events, stack):
    """Random requests in a drifting working set, which is the hardest case for `fits`."""
    rng, model = random.Random(0), files.Allocator("", 1 << 50)
    events, live, segments = [], [], []

    def log(action, address, size, frames):
        event = {"action": action, "addr": address, "size": size, "stream": 0}
        events.append({**event, "time_us": 1_700_000_000_000_000 + len(events), "frames": frames})

    while len(events) < n_events or live:
        if len(events) < n_events and rng.random() > len(live) / 2000:
            size, site = rng.randint(1, rng.choice([MIB, 8 * MIB, 64 * MIB])), rng.randrange(500)
            before, address = model.levels()[1], model.alloc(size, 0)
            if grown := model.levels()[1] - before:
                log("segment_alloc", address % (1 << 47) + (1 << 46), grown, stack(site))
                segment = {"address": events[-1]["addr"], "total_size": grown, "blocks": []}
                segments.append({**segment, "device": 0, "stream": 0})
            live.append((address, size, site))
            actions = ["alloc"]
        else:
            address, size, site = live.pop(rng.randrange(len(live)))
            model.free(address, False)
            actions = ["free_requested", "free_completed"]
        for action in actions:
            log(action, address % (1 << 47) + (1 << 46), size, stack(site))
    # In this order, references to frames take two bytes, so a file holds the most of them.
    return {"device_traces": [events], "segments": segments}


def write(path, n_events, depth, shared):
    frames = [{"filename": "/src/model.py", "line": n, "name": "forward"} for n in range(1, 51)]

    stacks = [random.Random(site).sample(frames, depth) for site in range(500)]

    def stack(site):
        return [frame if shared else dict(frame) for frame in stacks[site]]

    path.write_bytes(pickle.dumps(trace(n_events, stack)))


def measure(*arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "lowtide", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def measure_page(path):
    """Seconds to open the page, to answer a click, and to zoom: each until the next frame."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        actions = {
            "open": lambda: page.goto(path.resolve().as_uri()),
            "click": lambda: page.mouse.click(900, 300),
            "zoom": lambda: page.dispatch_event("#chart", "wheel", {"ctrlKey": True, "deltaY": -9}),
        }
        for title, action in actions.items():
            start = time.perf_counter()
            action()
            page.evaluate("new Promise(requestAnimationFrame)")
            print(f"  page, {title:10}{time.perf_counter() - start:5.2f} s")


def main(folder):
    for name, shape in SHAPES.items():
        path = folder / f"{name.replace(' ', '-')}.pickle"
        if not path.exists():
            # A child's peak memory starts at its parent's, so the parent stays small.
            writer = multiprocessing.Process(target=write, args=(path, *shape))
            writer.start()
            writer.join()
        size = path.stat().st_size
        print(f"{name}: {size / 1e6:.0f} MB, {shape[0]} events")
        commands = {
            "report": ["report", path],
            "report -o page": ["report", path, "-o", path.with_suffix(".html"), "--force"],
            "fits, yes": ["fits", path, "--capacity", "80GiB"],
            "fits, no": ["fits", path, "--capacity", "14.8GiB"],
        }
        for title, arguments in commands.items():
            seconds, peak = measure(*arguments)
            print(f"  {title:16}{seconds:5.2f} s {peak / size:5.1f} times the file")
        if shutil.which("chromium"):
            measure_page(path.with_suffix(".html"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
