"""Page faults and system time of a step, with and without the caching pool.

usage: python benchmarks/pool.py
"""

import contextlib
import resource
import statistics

import lowtide
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 3


def main() -> None:
    torch.set_num_threads(1)
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, use_cache=False))
    tokens = torch.randint(model.config.vocab_size, (1, 512))

    def measure(name: str, block: contextlib.AbstractContextManager[object]) -> None:
        rows = []
        for _ in range(2 + STEPS):
            before = resource.getrusage(resource.RUSAGE_SELF)
            with block:
                model(tokens, labels=tokens).loss.backward()
            model.zero_grad()
            after = resource.getrusage(resource.RUSAGE_SELF)
            system, user = after.ru_stime - before.ru_stime, after.ru_utime - before.ru_utime
            rows.append((after.ru_minflt - before.ru_minflt, system / (system + user)))
        faults, share = (statistics.median(column) for column in zip(*rows[-STEPS:], strict=True))
        print(f"{name:<24}{faults:>10,} faults{share:>8.1%} system time")

    measure("plain", contextlib.nullcontext())
    roomy = lowtide.Budget("auto")
    measure("room to spare", roomy)
    measure("limit at the plain peak", lowtide.Budget(roomy.last.plain_peak_bytes))
    measure('"min"', lowtide.Budget("min"))


if __name__ == "__main__":
    main()
