"""What a given limit costs, how well that is predicted, and what planning and changing lengths add.

usage: python limits.py [--rounds N] [curve] [lengths] [planning]
"""

import argparse
import functools
import random
import time

import lowtide
import torch
from frontier import Step, budgeted, step_seconds
from meter import MIB, peak_bytes, user_seconds
from workloads import WORKLOADS, Workload


def warm_peak(work: Workload, step: Step) -> int:
    """The peak of a third step, by which time the plan has been polished."""
    for _ in range(2):
        work.model.zero_grad()
        step()
    work.model.zero_grad()
    return peak_bytes(step)


def curve(name: str, rounds: int) -> None:
    work = WORKLOADS[name]()

    def plain() -> None:
        work.loss().backward()

    plain_peak, budget = warm_peak(work, plain), lowtide.Budget(extra=2**40)
    for _ in range(2):
        work.model.zero_grad()
        with budget:
            plain()
    choices = budget.tradeoff()[3:11:3]
    limits = [int(0.6 * plain_peak), *(choice.limit_bytes for choice in choices)]
    steps = [budgeted(work, limit) for limit in limits]
    peaks = [warm_peak(work, step) for step in steps]
    plain_time, *times = step_seconds(work, [plain, *steps], rounds)
    for choice, peak, seconds in zip([None, *choices], peaks, times, strict=True):
        measured = f"{peak / MIB:.1f} MiB ({peak / plain_peak:.0%}) {seconds / plain_time - 1:+.1%}"
        if choice is None:
            print(f"{name} at 60%: {measured}", flush=True)
        else:
            predicted = f"{choice.peak_bytes / MIB:.1f} MiB {choice.slowdown:+.1%}"
            print(f"{name} predicted {predicted}, measured {measured}", flush=True)


def lengths(count: int = 60) -> None:
    """One budget meets each length for the first time; the others have a plan for theirs."""
    work = WORKLOADS["llama"]()
    del work.blocks[6:], work.model.model.layers[6:]

    def train(budget: lowtide.Budget, length: int) -> None:
        tokens = torch.randint(2048, (2, length))
        work.model.zero_grad()
        with budget:
            work.model(tokens, labels=tokens, use_cache=False).loss.backward()

    roomy = lowtide.Budget(extra=2**40)
    train(roomy, 256)
    limit = int(0.6 * roomy.last.plain_peak_bytes)
    shared, changing, warm = lowtide.Budget(extra=limit), 0.0, 0.0
    for length in random.Random(0).sample(range(128, 257), count):
        own = lowtide.Budget(extra=limit)
        for _ in range(3):
            train(own, length)
        changing += user_seconds(functools.partial(train, shared, length))
        warm += user_seconds(functools.partial(train, own, length))
    print(f"{count} random lengths: {changing / warm - 1:+.1%} over a warm plan for each")


def planning(layers: int = 60) -> None:
    """A step's first op waits for the planner: in the second step for a plan, in the third for its
    polish. Here that op is an embedding, which itself takes microseconds."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=layers, **sizes)).train()
    tokens, clock = torch.randint(512, (4, 256)), []
    embedding = model.model.embed_tokens
    embedding.register_forward_pre_hook(lambda *_: clock.append(time.process_time()))
    embedding.register_forward_hook(lambda *_: clock.append(time.process_time()))

    def first_op_seconds(budget: lowtide.Budget) -> float:
        model.zero_grad()
        with budget:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        return clock.pop() - clock.pop()

    first_op_seconds(roomy := lowtide.Budget(extra=2**40))
    for share in (0.6, 0.3, 0.15):
        budget = lowtide.Budget(extra=share * roomy.last.plain_peak_bytes)
        _, plan, polish, later = (first_op_seconds(budget) for _ in range(4))
        print(
            f"{layers} Llama layers at {share:.0%}: {plan:.3f} s to plan, "
            f"{polish:.3f} s to polish, then {later:.3f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="curve|lengths|planning")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if "curve" in args.parts or not args.parts:
        for name in ("llama", "flux"):
            curve(name, args.rounds)
    if "lengths" in args.parts or not args.parts:
        lengths()
    if "planning" in args.parts or not args.parts:
        planning()


if __name__ == "__main__":
    main()
