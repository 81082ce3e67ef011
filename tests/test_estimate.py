"""`lowtide.estimate`, with no GPU. `mockgpu/profiles.py` checks its figures."""

import contextlib
import json
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lowtide
import pytest
import torch
from harness import MIB, Tower
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.cpu
GIB = 2**30


def estimate(function, **options):
    return lowtide.estimate(function, **{"capacity": "80GiB", **options})


def kinds_of(result):
    return {row.name: row.at_peak for row in result.by("kind")}


def train_tower(device, depth=8, rows=2**17, width=64):
    with device:
        model, x = Tower(depth, width), torch.randn(rows, width)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model.train_on(x)
        optimizer.step()
        optimizer.zero_grad()


def test_seven_billion_parameters_take_no_memory():
    result = estimate(lambda device: train_tower(device, depth=13, rows=512, width=8192))
    kinds = kinds_of(result)
    assert kinds["weights"] == pytest.approx(4 * 6.98e9, rel=0.01)
    assert kinds["gradients"] == kinds["weights"] == kinds["optimizer"] / 2
    # The default on a GPU updates all the weights at once, with one more copy.
    assert result.peak_active == pytest.approx(5 * kinds["weights"], rel=0.01)
    assert not result.fits
    assert "Recomputing would not help" in str(result)


def test_the_answer_agrees_with_the_saved_file(tmp_path):
    result = estimate(train_tower, capacity="2GiB")
    assert result.floor_bytes < GIB < 2 * GIB < result.peak_active <= result.smallest_capacity
    assert str(result).startswith("Does not fit in 2.00 GiB")
    assert 'should fit in Budget("auto")' in str(result)
    assert estimate(train_tower, capacity=result.smallest_capacity).fits
    result.save(tmp_path / "tower.lowtide")
    command = [sys.executable, "-m", "lowtide", "fits", "--json", "--capacity", "2GiB"]
    done = subprocess.run([*command, tmp_path / "tower.lowtide"], capture_output=True, check=False)
    verdict = json.loads(done.stdout)
    assert verdict == {name: getattr(result, name) for name in verdict}
    assert "Does not fit" in result._repr_html_()


@pytest.mark.parametrize(
    ("gpu", "dtype", "is_quadratic"),
    [("sm80", torch.bfloat16, False), ("sm75", torch.bfloat16, True), ("sm75", torch.half, False)],
)
def test_attention_depends_on_the_generation(gpu, dtype, is_quadratic):
    def attend(device):
        x = torch.ones(1, 8, 8192, 64, dtype=dtype, device=device, requires_grad=True)
        functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()

    assert (estimate(attend, gpu=gpu).peak_active > 8 * 8192**2) == is_quadratic


@pytest.mark.parametrize("device_type", ["cuda", "meta"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_autocast_casts_as_on_cuda_also_in_a_checkpoint(device_type, use_reentrant):
    seen = []

    def region(x):
        h = functional.linear(x, x)
        results = h, h.softmax(0), functional.layer_norm(h, [8]), h.addcmul(h, x), h.relu()
        seen.append([str(it.dtype).removeprefix("torch.") for it in results])
        return sum(results).sin()

    def train(device):
        x = torch.ones(8, 8, device=device, requires_grad=True)
        with torch.autocast(device_type, torch.bfloat16):
            y = checkpoint(region, x, use_reentrant=use_reentrant)
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32
        y.sum().backward()

    estimate(train)
    assert seen == [["bfloat16", "float32", "float32", "float32", "bfloat16"]] * 2


def test_a_usual_loop_runs_and_its_assumptions_are_stated():
    printed = []

    def train(device):
        model = nn.Sequential(nn.Embedding(1024, 256), nn.Linear(256, 1024, bias=False))
        model[1].weight = model[0].weight
        model.to(device)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.GradScaler()
        tokens = torch.arange(64).to(device)
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(tokens[tokens > 3]), tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        printed.extend([loss.item(), f"{loss:.1f}", tokens[:2].tolist(), bool(loss.isnan())])

    result = estimate(train)
    assert printed == [0.0, "0.0", [0, 0], False]
    assert max(result.over_time()["weights"]) == MIB
    assert max(result.over_time()["optimizer"]) == 2 * MIB + 512
    notes = " ".join(result.notes)
    for words in ("test_estimate.py:", "taken to be 0", "Only one step", "every element"):
        assert words in notes


def test_rms_norm_saves_only_its_input_and_recurrent_layers_are_flagged():
    def train(device):
        with device:
            nn.RMSNorm(1024)(torch.ones(4096, 1024, requires_grad=True)).sum().backward()
            nn.LSTM(4, 4)(torch.ones(2, 4))

    result = estimate(train)
    assert max(result.over_time()["activations"]) == pytest.approx(16 * MIB, rel=0.01)
    assert "recurrent layers" in result.notes[-1] and result.fits is None


def test_inference_mode_gives_what_no_grad_does():
    def evaluate(mode, device):
        with device, mode():
            assert Tower(2)(torch.ones(8, 4096, 64)).tolist() == 0

    peaks = [estimate(partial(evaluate, it)) for it in (torch.inference_mode, torch.no_grad)]
    assert peaks[0].peak_active == peaks[1].peak_active > 64 * MIB


def test_compiled_code_runs_eagerly():
    double = torch.compile(lambda x: x + x, fullgraph=True)
    assert estimate(lambda device: double(torch.ones(MIB, device=device))).peak_active == 8 * MIB


@pytest.mark.parametrize(
    ("limit", "capacity", "fits", "words"),
    [
        ({"total": "min"}, "8GiB", True, "Fits in"),
        ({"total": "4GiB"}, "8GiB", True, "Fits in"),
        ({"total": "auto"}, "1GiB", True, "The budget recomputes activations, which"),
        ({"extra": "64MiB"}, "8GiB", None, "above this budget's limit"),
    ],
)
def test_a_step_under_a_budget_fits_if_recomputing_is_enough(limit, capacity, fits, words):
    def train(device):
        with lowtide.Budget(**limit):
            train_tower(device, depth=6)

    result = estimate(train, capacity=capacity)
    assert result.fits is fits and words in str(result)
    assert "drop nothing here" in result.notes[-1]


@pytest.mark.parametrize(("host", "fits"), [(None, True), ("1GiB", None), (0, None)])
def test_a_model_that_is_larger_than_the_card_fits_with_host_memory(host, fits):
    def train(device):
        with device:
            model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(48)))
        optimizer, budget = torch.optim.AdamW(model.parameters()), lowtide.Budget(host=host)
        for _ in range(2):
            with budget:
                model(torch.ones(256, 2048, device=device)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    result = estimate(train, capacity="512MiB")
    assert result.fits is fits
    if fits:
        # Weights, gradients and state come to 3 GiB.
        assert 2.5 * 2**30 < result.host_bytes < 3 * 2**30 and result.slowdown > 1
        assert "GiB in host memory" in str(result)


@pytest.mark.parametrize(
    ("way", "fits"),
    [("plain", True), ("pointer", None), ("graph", None), ("outside", None), ("compiled", None)],
)
def test_a_loss_counts_as_tiled_only_where_a_budget_would_tile_it(way, fits):
    def train(device):
        with device:
            head, x = torch.nn.Linear(64, 32768), torch.ones(2048, 64)
            labels = torch.zeros(2048, dtype=torch.long)
        with contextlib.ExitStack() as block:
            block.enter_context(lowtide.Budget(host=0))
            logits = (torch.compile(head) if way == "compiled" else head)(x)
            if way == "pointer":
                logits.data_ptr()
            loss = torch.nn.functional.cross_entropy(logits, labels)
            if way == "outside":
                block.close()
            torch.autograd.grad(loss, head.weight, create_graph=way == "graph")

    # The logits take 256 MiB.
    assert estimate(train, capacity="512MiB").fits is fits


@torch.library.custom_op("test_estimate::attend", mutates_args=())
def attend(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


attend.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (torch.fft.rfft, "not known: _fft_r2c"),
        (attend, "not known: test_estimate.attend"),
        (lambda x: x[:, : int(x.argmax())] * 2, "came out empty"),
    ],
)
def test_what_is_not_known_is_never_a_yes(work, words):
    def run(device):
        work(torch.ones(4096, 1024, device=device))

    result = estimate(run)
    assert result.fits is None
    assert str(result).startswith("Cannot tell whether it fits") and words in str(result)
    assert estimate(run, capacity="8MiB").fits is False


def test_work_in_other_threads_is_counted_or_noticed():
    def in_a_thread(work):
        (thread := threading.Thread(target=work)).start()
        thread.join()

    def in_a_worker(work):
        jobs.put(work), worker.join()

    jobs, train = queue.Queue(), partial(train_tower, depth=1)
    (worker := threading.Thread(target=lambda: jobs.get()(), daemon=True)).start()
    with ThreadPoolExecutor(1) as pool:
        for run in (in_a_thread, lambda work: pool.submit(work).result()):
            result = estimate(lambda device, run=run: run(partial(train, device)))
            assert (result.fits, result.peak_active) == (None, estimate(train).peak_active)
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    assert "already running" in str(estimate(lambda device: in_a_worker(partial(train, device))))


def test_work_that_outlasts_the_function_is_a_doubt():
    def leaving(start):
        return estimate(lambda device: (torch.ones(4, device=device), start(gate.wait)))

    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            results = leaving(pool.submit), leaving(lambda it: threading.Thread(target=it).start())
        finally:
            gate.set()
    assert all(it.fits is None and "had not ended" in str(it) for it in results)


def test_a_bfloat16_trainer_runs_and_leaves_no_checkpoint_or_state(tmp_path):
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    rows, seen = [dict.fromkeys(("input_ids", "labels"), torch.arange(64))] * 8, set()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(saved := tmp_path / "model")

    def train(device):
        model = transformers.LlamaForCausalLM.from_pretrained(saved)
        model.lm_head.register_forward_hook(lambda _, args, logits: seen.add(logits.dtype))
        options = {"bf16": True, "max_steps": 2, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()

    before = dict(accelerate.PartialState._shared_state)
    result = estimate(train)
    assert result.fits and seen == {torch.bfloat16}
    assert max(result.over_time()["optimizer"]) >= 2 * max(result.over_time()["weights"]) - 4096
    assert (list(tmp_path.iterdir()), accelerate.PartialState._shared_state) == ([saved], before)


@pytest.mark.parametrize("mistake", [lambda x: x.unique(), lambda x: 1 / x.sum().item()])
def test_an_error_gets_a_note_and_pytorch_is_left_as_it_was(mistake):
    before = (torch.autocast.__init__, torch.Tensor.__format__, torch.is_autocast_enabled)
    with pytest.raises(Exception, match="tensors have no data"):
        estimate(lambda device: mistake(torch.ones(4, device=device)))
    assert before == (torch.autocast.__init__, torch.Tensor.__format__, torch.is_autocast_enabled)
    assert not torch._C._dispatch_tls_local_include_set().has(torch._C.DispatchKey.AutocastIPU)
    assert not torch.__future__.get_swap_module_params_on_conversion()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (train_tower, {"capacity": "auto"}, 'capacity: "auto" is not a size'),
        (train_tower, {"capacity": None}, "capacity"),
        (train_tower, {"capacity": -1}, "is not a size"),
        (train_tower, {"gpu": "A100"}, r'"sm80" \(A100\)'),
        (nn.Linear(1, 1), {}, "takes a function of a device"),
        (lambda device: torch.ones(4), {}, "made no tensor on the device"),
        (lambda device: estimate(train_tower), {}, "do not nest"),
    ],
)
def test_mistakes_have_clear_errors(function, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        estimate(function, **options)
