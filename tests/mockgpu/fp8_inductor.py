"""FP8 layers under Inductor on the mock GPU, which counts Triton's kernels and runs none."""

import lowtide
import mockcuda
import pytest
import torch
from mockcuda import triton_kernels


# Without the three products, on a card that has FP8 ones and on one that has not.
@pytest.mark.parametrize(
    ("recipe", "with_fp8", "without"), [("tensorwise", 13, 37), ("rowwise", 8, 48)]
)
def test_inductor_fuses_the_quantizing_where_triton_can_cast(recipe, with_fp8, without):
    layer = torch.nn.Linear(128, 128, device="cuda", dtype=torch.bfloat16)
    lowtide.fp8.convert(layer, recipe=recipe)
    x = torch.empty(128, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with triton_kernels.counted() as kernels:
        run = torch.compile(layer, fullgraph=True)
        for _ in range(2):
            before, waits = mockcuda.launches() + len(kernels), mockcuda.waits()
            torch.autograd.grad(run(x), [x, *layer.parameters()], x.detach())
    found = mockcuda.launches() + len(kernels) - before - 3
    assert found == (with_fp8 if torch.cuda.get_device_capability() >= (8, 9) else without)
    assert mockcuda.waits() == waits
