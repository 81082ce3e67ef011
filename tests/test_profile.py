"""`lowtide.profile()` on the CPU. `mockgpu/profiles.py` has what concerns CUDA."""

import contextlib
import gc
import inspect
import json
import subprocess
import sys
import threading

import lowtide
import pytest
import torch
from harness import MIB, Tower, outcome, peak_of, state_of
from lowtide._torch import devices
from torch import nn

pytestmark = pytest.mark.cpu
needs_hook = pytest.mark.skipif(sys.platform != "linux", reason="the allocator hook needs Linux")


@pytest.fixture(autouse=True)
def no_garbage():
    """Earlier tests' tensors must not be freed in the middle of a profile."""
    gc.collect()


@pytest.fixture(params=[pytest.param("hooked", marks=needs_hook), "unhooked"])
def either_way(request, monkeypatch):
    if request.param == "unhooked":
        monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")


def rows(profile, what, column="at_peak"):
    return {row.name: getattr(row, column) for row in profile.by(what)}


def growth(profile):
    return profile.peak_active - profile.over_time()["active"][0]


def line_number():
    return inspect.currentframe().f_back.f_lineno


def allocated_at(profile, number):
    lines = rows(profile, "line", "allocated")
    return sum(size for name, size in lines.items() if f"{__file__}:{number} " in name)


def report(path):
    command = [sys.executable, "-m", "lowtide", "report", "--json", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["devices"]


@needs_hook
@pytest.mark.parametrize("limit", [None, "12MiB"])
def test_the_peak_is_the_one_that_pytorchs_profiler_sees(limit):
    model, x, profile = Tower(4), torch.randn(2048, 64), lowtide.profile()

    def step():
        with profile, lowtide.Budget(extra=limit) if limit else contextlib.nullcontext():
            model.train_on(x)

    assert peak_of(step) == pytest.approx(growth(profile), abs=16 * 1024)
    assert profile.peak_reserved >= profile.peak_active
    assert profile.device == "cpu"
    assert rows(profile, "kind")["activations"] > growth(profile) / 2
    assert rows(profile, "kind", "allocated")["scratch"] > 20 * MIB


@pytest.mark.parametrize("limit", [None, "8MiB"])
def test_no_result_changes(either_way, limit):
    def step(profile):
        model, x = Tower(2), torch.randn(1024, 64)
        optimizer, labels = torch.optim.AdamW(model.parameters()), torch.arange(64)
        with profile, lowtide.Budget(extra=limit) if limit else contextlib.nullcontext():
            logits = model.blocks[0](x[:64])
            loss = nn.functional.cross_entropy(logits, labels, x[0].abs(), label_smoothing=0.1)
            spectrum = torch.linalg.svdvals(logits).sum() + torch.fft.fft(logits).abs().sum()
            (model(x) + loss + spectrum).backward()
            optimizer.step()
        return state_of(model)

    assert outcome(step, lowtide.profile()) == outcome(step, contextlib.nullcontext())


@pytest.mark.parametrize("is_built_inside", [False, True])
def test_kinds_phases_and_modules(either_way, is_built_inside):
    def build():
        model = nn.Sequential(nn.Linear(512, 1024, False), nn.Tanh(), nn.Linear(1024, 256, False))
        return model, torch.optim.Adam(model.parameters())

    def train(model, optimizer):
        for _ in range(2):
            model(torch.ones(2048, 512)).sum().backward()
            optimizer.step()

    built = None if is_built_inside else build()
    with lowtide.profile() as profile:
        train(*(built or build()))
    tensors = rows(profile, "tensor")
    assert tensors["0.weight float32[1024, 512]"] == 2 * MIB
    assert tensors["2.weight.grad float32[256, 1024]"] == MIB
    assert tensors["0.weight.exp_avg_sq float32[1024, 512]"] == 2 * MIB
    kinds, first = rows(profile, "kind"), {k: v[0] for k, v in profile.over_time().items()}
    assert kinds["weights"] - first["weights"] == 3 * MIB * is_built_inside
    assert kinds["gradients"] - first["gradients"] == 3 * MIB
    assert kinds["optimizer"] - first["optimizer"] == 6 * MIB + 8
    assert kinds["activations"] >= 8 * MIB
    assert rows(profile, "module", "allocated")["1"] == 2 * 8 * MIB
    assert {"forward", "backward", "optimizer"} <= set(rows(profile, "phase"))


def test_each_line_gets_its_own_bytes_even_with_no_module_and_no_call(either_way):
    x = torch.ones(MIB, requires_grad=True)
    with lowtide.profile() as profile:
        first = line_number() + 1
        y = x * 2
        z = y[: MIB // 2] + 1
        z.sin().sum().backward()
    assert allocated_at(profile, first) == pytest.approx(4 * MIB, abs=64)
    assert allocated_at(profile, first + 1) == pytest.approx(2 * MIB, abs=64)
    assert rows(profile, "phase", "allocated")["forward"] == pytest.approx(8 * MIB, abs=64)
    assert profile.over_time()["gradients"][-1] - profile.over_time()["gradients"][0] == 4 * MIB


@needs_hook
@pytest.mark.parametrize("way", ["budget", "checkpoint"])
def test_what_backward_makes_again_counts_as_activations(way):
    model, x = Tower(4), torch.randn(2048, 64)
    with lowtide.profile() as profile:
        if way == "budget":
            with lowtide.Budget(extra="10MiB"):
                model.train_on(x)
        else:
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).backward()
    phases, kinds = rows(profile, "phase", "allocated"), rows(profile, "kind", "allocated")
    assert kinds["activations"] > phases["forward"] + 10 * MIB
    assert 20 * MIB < kinds["scratch"] < phases["backward"] + phases.get("recompute", 0) - 10 * MIB


def test_a_recomputed_tensor_belongs_to_its_module_and_its_line(either_way):
    def build():
        return nn.Sequential(nn.Tanh(), nn.Dropout(), nn.ReLU(inplace=True), nn.Sigmoid())

    first, second, x = build(), build(), torch.ones(MIB // 4, requires_grad=True)
    with lowtide.profile() as profile:
        line = line_number() + 1
        y = lowtide.checkpoint(lambda x: second(first(x)).sum(), x)
        y.backward()
    modules, phases = rows(profile, "module", "allocated"), rows(profile, "phase", "allocated")
    assert phases["recompute"] >= 7 * MIB
    assert allocated_at(profile, line) == pytest.approx(
        phases["forward"] + phases["recompute"], abs=64
    )
    for model in ("Sequential#1", "Sequential#2"):
        assert modules[f"{model}/0"] == modules[f"{model}/3"] == 2 * MIB


def test_models_stay_apart_where_their_names_clash():
    class Critic(nn.Sequential):
        pass

    actor, critic = nn.Sequential(nn.Linear(256, 1024, False)), Critic(nn.Linear(256, 512, False))
    x = torch.ones(256, 256)
    with lowtide.profile() as both:
        for _ in range(3):
            nn.MSELoss()(actor(x)[:, :512], critic(x)).backward()
    modules = rows(both, "module", "count")
    assert modules["Sequential/0"] > 3 < modules["Critic/0"] and "0" not in modules
    assert [name for name in modules if "MSELoss" in name] == ["MSELoss"]
    assert rows(both, "tensor")["Critic/0.weight float32[512, 256]"] == MIB // 2
    with lowtide.profile() as one:
        critic(x)
    modules = rows(one, "module")
    assert (modules["0"], modules["Sequential/0"]) == (3 * MIB // 2, 2 * MIB)


def test_a_model_is_one_with_its_chunked_form_and_apart_from_its_successor():
    def train(width):
        model = nn.Sequential(nn.Linear(256, width, False))
        lowtide.chunked(model, 128, check=False)(torch.ones(256, 256)).sum().backward()

    with lowtide.profile() as profile:
        train(512), gc.collect(), train(1024)
    layers = {name for name in rows(profile, "module") if name.endswith("0")}
    assert layers == {"Sequential#1/0", "Sequential#2/0"}


def test_the_limits_of_two_budgets_are_both_shown():
    with lowtide.profile() as profile:
        for limit in ("8MiB", "1GiB"):
            with lowtide.Budget(extra=limit):
                torch.ones(8, requires_grad=True).sin().sum().backward()
    assert "8.0 MiB to 1.00 GiB" in str(profile)


def test_parts_that_are_called_alone_keep_their_paths():
    class Squash(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)  # This one has no path.

    parts = nn.ModuleDict({it: nn.Sequential(Squash()) for it in ("encoder", "decoder")})
    with lowtide.profile() as profile:
        for _ in range(2):
            x = torch.ones(MIB // 4, requires_grad=True)
            parts["decoder"](parts["encoder"](x)).sum().backward()
    modules = rows(profile, "module", "allocated")
    assert modules["encoder.0"] == modules["decoder.0"] == 2 * MIB


def test_a_line_is_the_users_own_however_deep_a_library_goes(either_way):
    source = "def call(depth):\n    return call(depth - 1) if depth else torch.ones(2**20)"
    exec(compile(source, "/env/site-packages/deep/core.py", "exec"), library := {"torch": torch})
    with lowtide.profile() as profile:
        line = line_number() + 1
        library["call"](40)
    assert allocated_at(profile, line) == 4 * MIB
    assert rows(profile, "library line")["/env/site-packages/deep/core.py:2 (call)"] == 4 * MIB


@pytest.mark.parametrize(("name", "start"), [("a.lowtide", b"{"), ("a.PNG", b"\x89PNG")])
def test_a_file_is_overwritten_only_with_force(tmp_path, name, start):
    with lowtide.profile() as profile:
        torch.ones(8)
    (path := tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="force=True"):
        profile.save(path)
    assert path.read_text() == "mine"
    profile.save(path, force=True)
    assert path.read_bytes().startswith(start)


@needs_hook
def test_the_columns_add_up_and_the_pools_cache_shows():
    model, x, budget = Tower(2), torch.randn(2048, 64), lowtide.Budget(extra="64MiB")
    with lowtide.profile() as profile, budget:
        model.train_on(x)
    columns = profile.over_time()
    assert max(columns.pop("active")) == profile.peak_active
    assert sorted(columns["seconds"]) == columns.pop("seconds")
    reserved = columns.pop("reserved")
    assert [sum(row) for row in zip(*columns.values(), strict=True)] == reserved
    assert columns["cached"][-1] > 8 * MIB


@needs_hook
def test_a_step_that_ran_out_of_memory_is_saved(tmp_path):
    model, x, path = Tower(), torch.randn(2048, 64), tmp_path / "step.lowtide"
    budget = lowtide.Budget(extra="3MiB", simulate_oom=True)
    with pytest.raises(torch.OutOfMemoryError), lowtide.profile() as profile, budget:
        model.train_on(x)
    profile.save(path)
    assert "out of memory" in str(profile).lower()
    expected = {"peak_active": profile.peak_active, "peak_reserved": profile.peak_reserved}
    assert report(path) == [{"device": "cpu", **expected}]
    assert [it.name for it in tmp_path.iterdir()] == [path.name]


def test_pages_keep_names_as_text(tmp_path):
    model = nn.Sequential()
    model.add_module("<img src=x onerror=alert(1)>", nn.Linear(1024, 4096))
    with lowtide.profile() as profile:
        model(torch.ones(8, 1024))
        profile.save(tmp_path / "early.svg")
    profile.save(tmp_path / "step.html")
    for page in ((tmp_path / "step.html").read_text(), profile._repr_html_()):
        assert "onerror=alert(1)" in page
        assert "<img src=x" not in page
    assert "<svg" in (tmp_path / "early.svg").read_text()


def test_compiled_code_stays_compiled(either_way):
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = nn.Linear(64, 64)
    compiled = torch.compile(lambda x: model(x).sin(), backend=backend, fullgraph=True)
    with lowtide.profile() as profile:
        for _ in range(2):
            compiled(torch.ones(4096, 64)).sum().backward()
    assert len(runs) == 2
    assert sum(rows(profile, "line", "allocated").values()) >= 6 * MIB


@needs_hook
def test_profiles_nest_and_see_other_threads():
    def allocate():
        torch.ones(4 * MIB)

    with lowtide.profile() as outer:
        kept = torch.ones(MIB)
        with lowtide.profile() as inner:
            thread = threading.Thread(target=allocate)
            thread.start()
            thread.join()
    assert (growth(outer), growth(inner)) == (kept.nbytes + 16 * MIB, 16 * MIB)
    assert allocated_at(inner, allocate.__code__.co_firstlineno + 1) == 16 * MIB


@needs_hook
def test_a_long_run_is_thinned_but_keeps_its_peak():
    many = [torch.ones(1)] * 5000
    with lowtide.profile() as profile:
        for step in range(80):
            torch._foreach_neg(many)
            if step == 25:
                torch.ones(4 * MIB)
    assert growth(profile) == max(profile.over_time()["active"]) - profile.over_time()["active"][0]
    assert growth(profile) == 16 * MIB
    assert len(profile.over_time()["active"]) < 600_000
    assert "left out" in profile.notes[0]


@needs_hook
def test_an_interrupt_that_lands_in_the_profiler_is_not_lost():
    # In a process of its own, where neither the shell nor the test runner has a say in signals.
    script = """if True:
        import signal, lowtide, torch
        from lowtide._profile import probes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        layer, walk = torch.nn.Linear(4, 4), probes._walk
        def interrupted(*args):
            probes._walk = walk
            signal.raise_signal(signal.SIGINT)
        try:
            with lowtide.profile():
                probes._walk = interrupted
                layer(torch.ones(4))
                torch.nn.Linear(4, 4)(torch.ones(4))
                sum(range(10))
        except KeyboardInterrupt:
            print("interrupted")
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "interrupted", done.stderr


def test_an_accelerators_totals_make_up_what_is_not_seen(monkeypatch):
    class Mps:
        torch_device, levels = "mps:0", (5 * MIB, 32 * MIB)

        def totals(self):
            return self.levels

    device = Mps()
    monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
    monkeypatch.setattr(devices, "accelerators_in_use", lambda: [device])
    with lowtide.profile() as profile:
        for device.levels in [(9 * MIB, 64 * MIB), (MIB, 64 * MIB)]:
            torch.ones(1)
    assert (profile.device, profile.peak_active, profile.peak_reserved) == (
        "mps",
        9 * MIB,
        64 * MIB,
    )
    assert "not hooked" in profile.notes[0]


def test_mistakes_have_clear_errors(tmp_path):
    profile = lowtide.profile()
    assert repr(profile) == "lowtide.profile()"
    with pytest.raises(RuntimeError, match="recorded nothing yet"):
        profile.save(tmp_path / "step.lowtide")
    with profile, pytest.raises(RuntimeError, match="already open"):
        profile.__enter__()
    with pytest.raises(ValueError, match='cannot be grouped by "layer"'):
        profile.by("layer")
    with pytest.raises(ValueError, match=r"does not write \.pdf"):
        profile.save(tmp_path / "step.pdf")
    with pytest.raises(FileNotFoundError, match="missing"):
        profile.save(tmp_path / "missing" / "step.lowtide")
