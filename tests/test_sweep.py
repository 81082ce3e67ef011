"""A seeded part of the OpInfo and ModuleInfo sweep. `make sweep` runs all of it."""

import collections
import random

import pytest
import sweep
from harness import DEVICE, ON_MOCK, replay_forced

# The sweep names its device itself.
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]
AROUND = [
    "no_grad+strided",
    "broadcast",
    "autocast+broadcast",
    "autocast+inference_mode",
    "autocast+forward_ad+strided",
]


@pytest.mark.parametrize(
    ("dtype", "around"),
    [*((dtype, "grad") for dtype in sweep.DTYPES), *(("float32", around) for around in AROUND)],
)
def test_samples_are_identical(dtype, around):

    def wanted(name):
        return random.Random(f"{name} {dtype} {around}").random() < 0.08

    total = collections.Counter()
    for table in sweep.TABLES:
        with replay_forced():
            counts, failures = sweep.sweep(table, dtype, around, 3, wanted, DEVICE)
        assert failures == {}
        total.update(counts)
    assert total["replayed ops"] > total["samples"] > 20
    # The mock computes on the CPU, which has far fewer kernels for complex32 than CUDA.
    if not (ON_MOCK and dtype == "complex32"):
        assert sweep.share_failing_plainly(total) <= sweep.most_failing_plainly(around)
