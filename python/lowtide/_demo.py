"""`lowtide demo`: fine-tunes one model three ways, and compares memory, time and weights."""

import contextlib
import copy
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import torch

import lowtide
from lowtide import _native
from lowtide._check.comparison import deterministic
from lowtide._check.machine import Refusal, choose_device
from lowtide._torch import peaks

DEFAULT_MODEL = "distilbert/distilgpt2"


@dataclass
class Run:
    name: str
    peak: int = 0
    seconds: list[float] = field(default_factory=list)
    loss: float = 0.0
    weights: list[torch.Tensor] = field(default_factory=list)

    def equals(self, other: "Run") -> bool:
        return all(map(torch.equal, self.weights, other.weights))


def run(model: str | None, steps: int, batch: int, length: int, device: str | None) -> int:
    try:
        where = choose_device(device)
        start, tokens = _load(model)
        batches = _batches(tokens, steps, batch, length, start.config).to(where)
    except Refusal as refusal:
        print(f"lowtide demo: {refusal}", file=sys.stderr)
        return 2
    print(f"{steps} steps of {batch} x {length} tokens of Python's reference manual, on {where}\n")

    def train(name: str, block: Any, checkpointing: bool = False) -> Run:
        network = copy.deepcopy(start).to(where).train()
        if checkpointing:
            # Newer transformers has renamed it, and warns of the old name.
            renamed = getattr(network, "activation_checkpointing_enable", None)
            (renamed or network.gradient_checkpointing_enable)({"use_reentrant": False})
        return _train(name, network, batches, block)

    # On CUDA, even two plain runs differ unless the kernels are told to be deterministic.
    with deterministic() if where.type == "cuda" else contextlib.nullcontext():
        runs = [train("plain", contextlib.nullcontext())]
        runs.append(train("per-block checkpointing", contextlib.nullcontext(), checkpointing=True))
        budget = lowtide.Budget(extra="min", device=where)
        runs.append(train("lowtide", budget))
        is_identical = runs[-1].equals(runs[0])
        if not is_identical:
            runs.append(train("plain, again", contextlib.nullcontext()))

    rows = [(it.name, it.peak, it.seconds, it.loss, it.equals(runs[0])) for it in runs]
    print(f"\n{_native.demo_table(rows)}\n")
    print("Peaks are the growth during forward and backward, as PyTorch itself measures it.")
    print(f"lowtide was asked for its lowest peak. Its own report:\n\n{budget.last}")
    if is_identical:
        return 0
    plain_repeats = runs[-1].equals(runs[0])
    print(f"\n{_native.check.demo_difference(str(where), plain_repeats)}")
    return int(plain_repeats)


def _load(name: str | None) -> tuple[Any, list[int]]:
    """A model and some text in its tokens. Without the hub, the default model starts at random."""
    # Otherwise transformers downloads kernels for a GPU, and lowtide cannot recompute those.
    os.environ["USE_HUB_KERNELS"] = "NO"
    # transformers imports optional packages, whose deprecations are no matter for a demo.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    try:
        import transformers
    except ImportError:
        raise Refusal("it needs transformers\nhelp: pip install 'lowtide[demo]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = "\n".join(topics.values())
    print(f"Loading {name or DEFAULT_MODEL} ...", flush=True)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name or DEFAULT_MODEL, dtype=torch.float32
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name or DEFAULT_MODEL)
    except Exception as error:  # The hub's client has many ways to be offline.
        if name is not None:
            cause = str(error).strip().splitlines()[0]
            raise Refusal(f"cannot load {name}: {cause}\nhelp: leave --model out") from None
        print("The hub cannot be reached (offline?), so this uses random weights and byte tokens.")
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=6, vocab_size=256, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config), list(text.encode())
    return model, tokenizer(text)["input_ids"]


def _batches(tokens: list[int], steps: int, batch: int, length: int, config: Any) -> torch.Tensor:
    longest = getattr(config, "max_position_embeddings", length)
    if length > longest:
        raise Refusal(f"this model takes at most {longest} tokens\nhelp: lower --length")
    positions = torch.arange(steps * batch * length) % len(tokens)
    return torch.tensor(tokens)[positions].view(steps, batch, length)


def _train(name: str, network: Any, batches: torch.Tensor, block: Any) -> Run:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-5)
    result, progress = Run(name), _native.Progress(name, len(batches))

    def forward_and_backward(tokens: torch.Tensor) -> Callable[[], None]:
        def step() -> None:
            started = time.perf_counter()
            with block:
                loss = network(tokens, labels=tokens, use_cache=False).loss
                loss.backward()
            result.loss = loss.item()
            result.seconds.append(time.perf_counter() - started)

        return step

    for tokens in batches:
        result.peak = max(result.peak, peaks.growth(forward_and_backward(tokens), batches.device))
        optimizer.step()
        optimizer.zero_grad()
        progress.advance(f"loss {result.loss:.3f}")
    result.weights = [weight.detach().cpu() for weight in network.parameters()]
    return result
