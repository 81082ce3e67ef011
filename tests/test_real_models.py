"""Real architectures hold the peak of per-block checkpointing, with identical gradients."""

import contextlib
import os
import subprocess
import sys

import frontier
import lowtide
import pytest
import torch
from harness import assert_no_worse_than_checkpointing, bits, inside, outcome, peak_of, state_of
from lowtide import _demo
from test_checkpoint import plainly
from workloads import WORKLOADS

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.cpu


def workload(name):
    try:
        return WORKLOADS[name]()
    except OSError as error:
        pytest.skip(f"the pretrained weights cannot be downloaded: {error}")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(it, marks=[pytest.mark.slow] * (it in ("gpt2", "minilm", "resnet50")))
        for it in WORKLOADS
    ],
)
def test_a_workload_holds_the_every_block_peak_from_its_first_step(name):
    work = workload(name)

    def measured(step):
        work.model.zero_grad()
        torch.manual_seed(1)
        return peak_of(step), [hash(bits(it.grad)) for it in work.model.parameters()]

    _, expected = measured(lambda: work.loss().backward())
    limit = int(1.01 * measured(frontier.checkpointed(work, len(work.blocks)))[0])
    step = inside(lowtide.Budget(extra=limit), lambda: work.loss().backward())
    for _ in range(3):
        peak, gradients = measured(step)
        assert peak <= limit
        assert gradients == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_min_and_checkpoint_are_no_worse_than_checkpointing(name):
    work = workload(name)
    assert_no_worse_than_checkpointing(work.model, work.blocks, lambda: work.loss().backward())


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config), torch.randint(40, (1, 10))


def on_a_prefix_cache(wrap):
    model, tokens = small_llama()
    with torch.no_grad():
        prefix = model.eval()(tokens[:, :6], use_cache=True).past_key_values
    rest = tokens[:, 6:]
    wrap(lambda: model.train()(rest, labels=rest, past_key_values=prefix).loss).backward()
    return state_of(model)


def with_adapters_switched_before_backward(wrap):
    peft = pytest.importorskip("peft")
    model, tokens = small_llama()
    options = {"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    model.add_adapter("other", peft.LoraConfig(**options))
    loss = wrap(lambda: model(tokens, labels=tokens).loss)
    model.set_adapter("other")
    loss = loss + wrap(lambda: model(tokens, labels=tokens).loss)
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora" in name)
    loss.backward()
    return state_of(model)


@pytest.mark.parametrize("in_budget", [False, True])
@pytest.mark.parametrize("step", [on_a_prefix_cache, with_adapters_switched_before_backward])
def test_checkpoint_around_stateful_models(step, in_budget):
    expected = outcome(step, plainly)
    with lowtide.Budget("min") if in_budget else contextlib.nullcontext():
        assert outcome(step, lowtide.checkpoint) == expected


def command(*words):
    line = [sys.executable, "-m", "lowtide", *words]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_the_demo_works_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    done = command("demo", "--steps", "2", "--batch", "2", "--length", "128")
    assert done.returncode == 0, done.stderr
    assert "random weights" in done.stdout
    assert "step 2/2" in done.stderr
    row = next(line for line in done.stdout.splitlines() if line.startswith("  lowtide"))
    assert row.endswith("identical")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--version"], 0, f"lowtide {lowtide.__version__}"),
        ([], 2, "Usage: lowtide"),
        (["demo", "--steps", "0"], 2, "--steps"),
        (["demo", "--device", "gpu"], 2, "help: it has 'cpu'"),
    ],
)
def test_the_command_line(words, status, text):
    done = command(*words)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


@pytest.mark.parametrize(("culprit", "status"), [("lowtide", 1), ("plain", 0)])
def test_the_demo_blames_lowtide_only_where_plain_runs_agree(monkeypatch, capsys, culprit, status):
    def train(name, network, batches, block):
        with block:
            weight = torch.tensor(len(name) if name.startswith(culprit) else 0)
        return _demo.Run(name, peak=2**20, seconds=[1.0], weights=[weight])

    def offline(name, **options):
        switches.append(os.environ["USE_HUB_KERNELS"])
        raise OSError("offline")

    switches = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", offline)
    monkeypatch.setattr(_demo, "_train", train)
    assert _demo.run(None, steps=1, batch=1, length=8, device="cpu") == status
    assert ("lowtide is at fault" in capsys.readouterr().out) == bool(status)
    assert switches == ["NO"]
