"""A seeded part of the OpInfo and ModuleInfo sweep. `make sweep` runs all of it."""

import random

import pytest
import sweep
from harness import DEVICE, replay_forced

# The sweep names its device itself.
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]
AROUND = ["no_grad", "autocast", "autocast+inference_mode", "autocast+forward_ad"]


@pytest.mark.parametrize(
    ("dtype", "around"),
    [*((dtype, "grad") for dtype in sweep.DTYPES), *(("float32", around) for around in AROUND)],
)
def test_samples_are_identical(dtype, around, monkeypatch):
    # For each entry it would search every imported module for the source of every frame.
    monkeypatch.setattr("torch.testing._internal.common_utils.extract_test_fn", lambda: None)

    def wanted(name):
        return random.Random(f"{name} {dtype} {around}").random() < 0.15

    samples = replayed = 0
    for table in sweep.TABLES:
        with replay_forced():
            counts, failures = sweep.sweep(table, dtype, around, 3, wanted, DEVICE)
        assert failures == {}
        samples += counts.get("samples", 0)
        replayed += counts.get("replayed ops", 0)
    assert replayed > samples > 20
