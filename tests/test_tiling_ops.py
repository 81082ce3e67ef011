"""Each op that is tiled by default gives an element the same bits, wherever that lies."""

import re
from pathlib import Path

import lowtide
import pytest
import torch
from harness import bits

aten = torch.ops.aten
OPS = {
    "_to_copy": lambda x, y: x.to(torch.float16),
    "clone": lambda x, y: x.clone(),
    "copy": lambda x, y: x.clone().copy_(y),
    "fill": lambda x, y: x.clone().fill_(0.3),
    "zero": lambda x, y: x.clone().zero_(),
    "rsub": lambda x, y: 0.3 - x,
    "tanh_backward": aten.tanh_backward,
    "pow": lambda x, y: x**2,
    "where": lambda x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 0.3),
    "clamp": lambda x, y: x.clamp(-0.3, 0.7),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0.0),
    "log": lambda x, y: x.abs().log(),
    "log1p": lambda x, y: x.abs().log1p(),
    "sqrt": lambda x, y: x.abs().sqrt(),
    "xlogy": lambda x, y: x.xlogy(y.abs()),
    "bitwise_not": lambda x, y: ~(x > 0),
    "bitwise_and": lambda x, y: (x > 0) & (y > 0),
    "bitwise_or": lambda x, y: (x > 0) | (y > 0),
}
BINARY = (
    "add sub mul div clamp_min clamp_max maximum minimum eq ne lt le gt ge logical_and logical_or"
)


def listed():
    source = Path(__file__).parents[1] / "crates/lowtide-ops/src/rows.rs"
    return re.findall(
        r"\w+", re.search(r'EXACT: OpSet = OpSet\(\s*"([^"]*)"', source.read_text())[1]
    )


def calls(name):
    if name in OPS:
        return [OPS[name]]
    op = getattr(torch, name)
    if name not in BINARY.split():
        return [lambda x, y: op(x)]
    with_others = [lambda x, y: op(x, y[:, :1]), lambda x, y: op(x, torch.tensor(0.3))]
    return [op, *with_others]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_kernels_vector_code_and_its_tail_agree(dtype):
    # Rows of 7 are all tail, and the whole is nearly all vectors.
    x, y = (torch.randn(600, 7).mul(3).to(dtype) for _ in range(2))
    for name in listed():
        for call in calls(name):
            by_rows = torch.cat([call(a, b) for a, b in zip(x.split(1), y.split(1), strict=True)])
            assert bits(by_rows) == bits(call(x, y)), name


@pytest.mark.parametrize("call", [torch.sigmoid, lambda x: x**1.5, lambda x: x.add(x, alpha=0.3)])
def test_any_other_op_gets_its_whole_argument(call):
    head, hidden = torch.nn.Linear(8, 2053), torch.randn(200, 8)
    with lowtide.Budget("min"):
        assert type(head(hidden).abs()) is not torch.Tensor
        assert type(call(head(hidden).abs())) is torch.Tensor
