"""`lowtide report` and `lowtide fits`, run as a user runs them."""

import gzip
import io
import lzma
import os
import pickle
import shutil
import struct
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import torch
from matplotlib import image
from recordings import MIB, Recording, answer, fragmented, lowtide, peaks

pytestmark = pytest.mark.cpu

REAL = Path(__file__).parents[2] / "shared/data/snapshots"
TRACED = {
    "empty_lm_train_amp": (984657920, 1205862400),
    "empty_lm_forward": (416297472, 463470592),
    "empty_tiny": (3249144832, 3781165056),
    "mid_expandable_forward": (13724932096, 13759414272),
    "mid_train_small": (764083200, 937426944),
    "mid_steady": (13927832064, 14180941824),
    "mock216_record_stream": (62914560, 62914560),
    "mock216_private_pool": (62914560, 94371840),
}
OTHERS = {
    "old_history_schema": (11840159744, 11844714496),
    "ring_of_one": (16397578240, 17133731840),
    "no_trace_pending_free": (24916034560, 26189234176),
    "mock216_oom_retries": (922370560, 1059061760),
}
needs_real = pytest.mark.skipif(
    not REAL.is_dir(), reason="the real snapshots are not part of this repository"
)


@pytest.fixture
def step(tmp_path):
    return fragmented().save(tmp_path / "step.pickle")


@needs_real
def test_real_snapshots_give_their_peaks():
    expected = TRACED | OTHERS
    devices = answer("report", *(REAL / f"{name}.pickle" for name in expected))["devices"]
    assert {Path(entry["file"]).stem: peaks(entry) for entry in devices} == expected


@needs_real
@pytest.mark.parametrize("name", TRACED)
def test_a_replay_with_room_repeats_a_real_snapshot(name):
    assert peaks(answer("fits", REAL / f"{name}.pickle", "--capacity", "80GiB")) == TRACED[name]


@needs_real
def test_a_replay_repeats_the_refusals_of_a_real_snapshot():
    verdict = answer("fits", REAL / "mock216_oom_retries.pickle", "--capacity", "1GiB")
    assert not verdict["fits"] and peaks(verdict) == OTHERS["mock216_oom_retries"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_json_has_each_devices_peaks(tmp_path, protocol):
    entry = {"device": "cuda:0", "peak_active": 240 * MIB, "peak_reserved": 420 * MIB}
    assert answer("report", fragmented().save(tmp_path / "a", protocol)) == {"devices": [entry]}


def test_fits_answers_by_its_exit_status_and_names_a_setting_that_helps(step):
    assert lowtide("fits", step, "--capacity", "420MiB").returncode == 0
    no = lowtide("fits", step, "--capacity", "419 MiB")
    assert no.returncode == 1 and "220.0 MiB at train.py:7 (loss)" in no.stdout
    setting = no.stdout.split("It fits with ")[1].split()[0]
    assert answer("fits", step, "--capacity", "419MiB", "--alloc-conf", setting) == {
        "fits": True,
        "peak_active": 240 * MIB,
        "peak_reserved": 240 * MIB,
        "smallest_capacity": 240 * MIB,
    }


def test_neither_command_imports_torch(step):
    for arguments in (["report", step], ["fits", step, "--capacity", "1GB"]):
        command = [sys.executable, "-X", "importtime", "-m", "lowtide", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "lowtide._cli" in done.stderr and "torch" not in done.stderr


def test_the_neediest_of_several_devices_is_judged(tmp_path):
    snapshot, other = fragmented().snapshot(), Recording(device=2).grow(1000, 300).snapshot()
    snapshot["segments"] += other["segments"]
    snapshot["device_traces"] += other["device_traces"][1:]
    path = tmp_path / "two"
    path.write_bytes(pickle.dumps(snapshot))
    assert [entry["device"] for entry in answer("report", path)["devices"]] == ["cuda:0", "cuda:2"]
    assert not answer("fits", path, "--capacity", "300MiB")["fits"]
    assert answer("fits", path, "--capacity", "300MiB", "--device", "cuda:2")["fits"]
    assert "it has cuda:0, cuda:2" in lowtide("report", path, "--device", "1").stderr


@pytest.mark.parametrize(
    ("releaser", "asker", "reserved"),
    [("empty_cache", "step", 200), ("step", "step", 300), (None, None, 300)],
)
def test_only_the_programs_own_releases_are_replayed(tmp_path, releaser, asker, reserved):
    recording = Recording().grow(1000, 100).free(1000).release(1000, releaser)
    path = recording.grow(2000, 200, asker).save(tmp_path / "a")
    assert answer("fits", path, "--capacity", "1GiB")["peak_reserved"] == reserved * MIB


def test_ties_follow_the_addresses_if_the_recording_did(tmp_path):
    recording = Recording()
    for start in (2000, 1000):
        recording.grow(start, 40).free(start).alloc(start, 20).alloc(start + 20, 20)
    # Of the two holes, the older PyTorch fills the lower, which lets the other segment empty.
    recording.free(2000).free(1000).alloc(1000, 20).free(2020).alloc(2000, 40)
    verdict = answer("fits", recording.save(tmp_path / "a"), "--capacity", "1GiB")
    assert verdict["peak_reserved"] == 80 * MIB


def test_a_block_older_than_the_trace_shows_its_tail_by_its_neighbour(tmp_path):
    recording = Recording().grow(1000, 100).free(1000).alloc(1000, 19.5)
    recording.events.clear()
    path = recording.alloc(1020, 30).free(1000).save(tmp_path / "a")
    assert peaks(answer("report", path)["devices"][0]) == (50 * MIB, 100 * MIB)


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_either_half_of_a_free_is_enough(tmp_path, skipped):
    recording = fragmented().alloc(2000, 220).free(2000)
    recording.events = [event for event in recording.events if event["action"] != skipped]
    path = recording.save(tmp_path / "a")
    assert peaks(answer("report", path)["devices"][0]) == (240 * MIB, 420 * MIB)
    assert peaks(answer("fits", path, "--capacity", "1GiB")) == (240 * MIB, 420 * MIB)


def test_missing_events_are_pointed_out(tmp_path):
    recording = fragmented()
    recording.events = [event for event in recording.events if "free" not in event["action"]]
    path = recording.save(tmp_path / "a")
    assert "events are missing" in lowtide("report", path).stdout
    assert "events are missing" in lowtide("fits", path, "--capacity", "1GiB").stdout


def test_a_snapshot_without_a_trace_shows_what_it_has(tmp_path):
    recording = fragmented()
    recording.events.clear()
    path = recording.save(tmp_path / "a")
    shown = lowtide("report", path)
    assert shown.returncode == 0
    assert "420.0 MiB" in shown.stdout and "_record_memory_history" in shown.stdout
    asked = lowtide("fits", path, "--capacity", "1GiB")
    assert asked.returncode == 2
    assert "420.0 MiB" in asked.stderr and "_record_memory_history" in asked.stderr
    assert lowtide("fits", path, "--capacity", "10MiB").returncode == 1
    path.write_bytes(pickle.dumps(recording.snapshot()["segments"]))
    assert peaks(answer("report", path)["devices"][0]) == (20 * MIB, 420 * MIB)


def test_a_gzipped_file_reads_as_its_contents_do(step, tmp_path):
    (packed := tmp_path / "packed").write_bytes(gzip.compress(step.read_bytes()))
    assert peaks(answer("report", packed)["devices"][0]) == (240 * MIB, 420 * MIB)


def test_a_recording_with_no_peak_is_no_saving(step, tmp_path):
    moment = fragmented()
    moment.events.clear()
    empty, moment = Recording().save(tmp_path / "empty"), moment.save(tmp_path / "moment")
    for files in ([step, empty, moment], [empty, step, moment]):
        shown = lowtide("report", *files).stdout
        assert shown.count("cannot be compared") == 2 and "Compared with" not in shown


def test_a_recording_that_began_mid_run_says_so(step, tmp_path):
    recording = fragmented()
    del recording.events[:-4]
    assert "mid-run, with 20.0 MiB" in lowtide("report", recording.save(tmp_path / "a")).stdout
    assert "mid-run" not in lowtide("report", step).stdout


def held_by(path, title):
    """The names and sizes in one of the summary's tables."""
    section = lowtide("report", path).stdout.split(f" {title}\n")[1].split("\n\n")[0]
    return {row.split("%")[1].strip(): row.split()[0] for row in section.splitlines()}


@pytest.mark.parametrize("update", [("optimizer.py", "step"), ("train.py", "update")])
def test_weights_that_an_update_replaces_stay_weights(tmp_path, update):
    recording = Recording().reserve(0, 1000).alloc(0, 10, "__init__")
    for weight in (100, 200):
        recording.alloc(500, 2, "forward").alloc(600, 4, "backward").free(500)
        recording.alloc(weight + 50, 10, [update]).alloc(weight, 10, [update])
        recording.alloc(700, 10, [update]).free(700).free(weight - 100).free(600)
    kinds = held_by(recording.alloc(500, 90, "forward").save(tmp_path / "a"), "kind")
    state = "optimizer" if update[1] == "step" else "other"
    assert kinds == {"weights": "10.0", state: "20.0", "activations": "90.0"}


def test_what_a_checkpoint_makes_again_is_activations(tmp_path):
    recording = Recording().reserve(0, 1000).alloc(0, 10, "forward").alloc(10, 2, "backward")
    recording.alloc(100, 50, [("model.py", "forward"), ("train.py", "backward")]).free(100)
    kinds = held_by(recording.save(tmp_path / "a"), "kind")
    assert kinds == {"gradients": "2.0", "activations": "60.0"}


def test_frames_of_shared_libraries_are_not_lines(tmp_path):
    stack = [("/lib/libc10.so", "malloc"), ("/lib/libc.so.6", "start"), ("train.py", "main")]
    path = Recording().reserve(0, 100).alloc(0, 10, stack).save(tmp_path / "a")
    assert held_by(path, "source line") == {"train.py:7 (main)": "10.0"}


def test_a_size_as_nvidia_smi_prints_it_gets_a_hint(step):
    done = lowtide("fits", step, "--capacity", "24576")
    assert done.returncode == 2 and "write 24576MiB" in done.stderr


def test_a_line_is_the_users_own_however_deep_a_library_goes(tmp_path):
    inner = [("/env/site-packages/torch/nn/functional.py", "linear")]
    library = [("/env/site-packages/peft/lora.py", "apply")] * 300
    outer = [("/home/me/train.py", "main"), ("/env/bin/accelerate", "<module>")]
    path = Recording().grow(0, 20, inner + library + outer).save(tmp_path / "a")
    assert held_by(path, "source line") == {"/home/me/train.py:7 (main)": "20.0"}
    assert held_by(path, "library line") == {"/env/site-packages/peft/lora.py:7 (apply)": "20.0"}


def torch_file(**options):
    buffer = io.BytesIO()
    torch.save(torch.nn.Linear(2, 2).state_dict(), buffer, **options)
    return buffer.getvalue()


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


BAD_FILES = {
    "empty": (lambda: b"", "empty"),
    "cut": (lambda: pickle.dumps(fragmented().snapshot())[:-50], "cut short"),
    "weights": (torch_file, "model weights"),
    "old weights": (lambda: torch_file(_use_new_zipfile_serialization=False), "model weights"),
    "safetensors": (lambda: struct.pack("<Q", 0x480) + b'{"w":{}}', "model weights"),
    "objects": (lambda: pickle.dumps({"w": torch.ones(2)}), "none of its code was run"),
    "other data": (lambda: pickle.dumps({"segments": [1, 2]}), "other data"),
    "cut gzip": (lambda: gzip.compress(pickle.dumps(fragmented().snapshot()))[:-9], "cut short"),
    "gzipped weights": (lambda: gzip.compress(torch_file()), "model weights"),
    "xz": (lambda: lzma.compress(b"\x80\x04"), "unpack it"),
    "other list": (lambda: b'[{"loss": 1}]', "not a memory recording"),
    "no memory events": (lambda: b'{"traceEvents": [{"ph": "X"}]}', "profile_memory=True"),
    "text": (lambda: b"step,loss\n", "not a memory recording"),
    "deep": (lambda: pickle.dumps(nested(100)), "nested too deeply"),
    "no size": (
        lambda: pickle.dumps({"segments": [], "device_traces": [[{"action": "alloc", "addr": 0}]]}),
        "no valid size",
    ),
    "long": (
        lambda: pickle.dumps({"segments": [], "device_traces": [[{}] * 30_000] * 1000}),
        "20 million events",
    ),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_exits_2_with_its_name_and_the_cause(tmp_path, kind):
    contents, cause = BAD_FILES[kind]
    path = tmp_path / "input.bin"
    path.write_bytes(contents())
    for done in (
        lowtide("report", path, "-o", tmp_path / "out.html"),
        lowtide("fits", path, "--capacity", "1GB", "--json"),
    ):
        assert (done.returncode, done.stdout) == (2, "")
        assert str(path) in done.stderr and cause in done.stderr and "help:" in done.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_or_huge_file_exits_2(tmp_path, step):
    with step.open("r+b") as file:
        file.truncate(2 << 30)
    for path, cause in [(step, "the limit is 2 GiB"), (tmp_path / "typo", "os error")]:
        done = lowtide("report", path)
        assert done.returncode == 2 and str(path) in done.stderr and cause in done.stderr


@pytest.mark.skipif(not shutil.which("prlimit"), reason="prlimit is not on PATH")
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda: gzip.compress(b"[") + gzip.compress(bytes(16 * MIB)) * 128, "limit is 2 GiB"),
        # The lists never end, so a reader that went on would call them cut short.
        (lambda: b"[[" + b"0," * 20_000_002, "20 million events"),
        (lambda: b"[" + b"{}," * 10_000_000, "not a memory recording"),
    ],
    ids=["gzip", "rows", "other objects"],
)
def test_a_file_past_a_limit_is_refused_before_it_fills_memory(tmp_path, contents, cause):
    (path := tmp_path / "a").write_bytes(contents())
    command = ["prlimit", f"--as={1024 * MIB}", sys.executable, "-m", "lowtide", "report", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and cause in done.stderr


def test_a_pickles_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a").write_bytes(pickle.dumps({**fragmented().snapshot(), "extra": Trap()}))
    assert lowtide("report", tmp_path / "a").returncode == 2
    assert not (tmp_path / "ran").exists()


def test_shared_references_stay_shared(tmp_path):
    laughs = ["ha"]
    for _ in range(20):
        laughs = [laughs] * 10
    snapshot = {**fragmented().snapshot(), "laughs": laughs}
    snapshot["itself"] = snapshot
    (tmp_path / "a").write_bytes(pickle.dumps(snapshot))
    assert peaks(answer("report", tmp_path / "a")["devices"][0]) == (240 * MIB, 420 * MIB)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--capacity"),
        (["--capacity", "lots"], "not a size"),
        (["--capacity", "24"], "write 24GiB"),
        (["--capacity", "-4GiB"], "out of range"),
        (["--capacity", "4GiB", "--alloc-conf", "expandable:True"], "not an allocator setting"),
    ],
)
def test_a_bad_option_exits_2(step, options, cause):
    done = lowtide("fits", step, *options)
    assert done.returncode == 2 and cause in done.stderr


def test_an_output_is_overwritten_only_with_force(step, tmp_path):
    out = tmp_path / "out.html"
    out.write_text("mine")
    refused = lowtide("report", step, "-o", out)
    assert refused.returncode == 2 and "--force" in refused.stderr and out.read_text() == "mine"
    assert lowtide("report", step, "-o", out, "--force").returncode == 0
    assert out.read_bytes().startswith(b"<!doctype html>")
    assert ".svg" in lowtide("report", step, "-o", tmp_path / "out.pdf").stderr


def test_pictures_state_the_difference_and_keep_names_as_text(step, tmp_path):
    after = Recording().grow(1000, 60).save(tmp_path / "a&b.pickle")
    assert lowtide("report", step, after, "-o", tmp_path / "out.svg").returncode == 0
    text = " ".join(" ".join(ET.parse(tmp_path / "out.svg").getroot().itertext()).split())
    assert "a&b.pickle needs 180.0 MiB less active memory (-75%)" in text

    assert lowtide("report", after, "-o", tmp_path / "out.PNG").returncode == 0
    pixels = (image.imread(tmp_path / "out.PNG") * 255).round()
    middle = pixels[len(pixels) // 2]
    # The one block is live in the second half.
    assert list(middle[600]) == [0xE2, 0xE6, 0xEC, 255]
    assert list(middle[1600]) == [0x7F, 0x9C, 0xB3, 255]


def test_names_cannot_steer_the_terminal(tmp_path):
    shown = lowtide("report", fragmented("\x1b[2Jwipe").save(tmp_path / "a")).stdout
    assert "[2Jwipe" in shown and "\x1b" not in shown
