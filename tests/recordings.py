"""Made-up memory snapshots, and the command line that reads them."""

import json
import pickle
import subprocess
import sys

MIB = 1 << 20


def lowtide(*arguments):
    command = [sys.executable, "-m", "lowtide", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, timeout=60)


def answer(*arguments):
    done = lowtide(*arguments, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def peaks(entry):
    return entry["peak_active"], entry["peak_reserved"]


class Recording:
    """One device's trace and final state, as PyTorch writes them. Sizes and addresses are MiB."""

    def __init__(self, device=0):
        self.device, self.events, self.segments, self.live = device, [], {}, {}

    def log(self, action, address, size, function=None):
        """`function` is in `train.py`, or else a stack of files and functions, innermost first."""
        stack = [("train.py", function)] if isinstance(function, str) else function or []
        frames = [{"filename": file, "line": 7, "name": name} for file, name in stack]
        event = {"action": action, "addr": int(address * MIB), "size": int(size * MIB)}
        self.events.append({**event, "stream": 0, "time_us": len(self.events), "frames": frames})
        return self

    def reserve(self, address, size, function=None):
        self.segments[address] = size
        return self.log("segment_alloc", address, size, function)

    def release(self, address, function=None):
        return self.log("segment_free", address, self.segments.pop(address), function)

    def alloc(self, address, size, function=None):
        self.live[address] = size
        return self.log("alloc", address, size, function)

    def grow(self, address, size, function=None):
        return self.reserve(address, size, function).alloc(address, size, function)

    def refuse(self, size, function=None):
        return self.log("oom", 0, size, function)

    def free(self, address):
        size = self.live.pop(address)
        return self.log("free_requested", address, size).log("free_completed", address, size)

    def snapshot(self):
        def segment(start, length):
            blocks = [
                {"address": address * MIB, "size": size * MIB, "state": "active_allocated"}
                for address, size in self.live.items()
                if start <= address < start + length
            ]
            place = {"device": self.device, "address": start * MIB, "total_size": length * MIB}
            return {**place, "stream": 0, "segment_type": "large", "blocks": blocks}

        return {
            "segments": [segment(*item) for item in self.segments.items()],
            "device_traces": [[]] * self.device + [self.events],
        }

    def save(self, path, protocol=4):
        path.write_bytes(pickle.dumps(self.snapshot(), protocol))
        return path


def fragmented(function="make_batch"):
    """20 MiB pin a segment of 200, and then come 220 more: 240 active, 420 reserved."""
    recording = Recording().grow(1000, 200, "warm_up").free(1000)
    return recording.alloc(1000, 20, function).grow(2000, 220, "loss").free(2000)
