"""Real libraries of kernels, beside PyTorch's checkpoint."""

import importlib

import pytest
import torch
from harness import assert_stack_matches_checkpointing
from test_traps_custom import Layer
from torch import nn

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("is_nested", [False, True])
def test_qlora(is_nested):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    class Adapted(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            options = {"quant_type": "nf4", "compress_statistics": is_nested}
            self.base = bitsandbytes.nn.Linear4bit(*sizes, bias=False, **options).to("cpu")
            self.adapter = nn.Sequential(nn.Linear(sizes[0], 4), nn.Linear(4, sizes[1]))

        def forward(self, x):
            return self.base(x) + self.adapter(x)

    def make_layer():
        layer = Layer(nn.SiLU())
        layer.up, layer.down = Adapted(64, 256), Adapted(256, 64)
        assert layer.up.base.weight.dtype == torch.uint8
        return layer

    # As after `enable_input_require_grads`, which checkpointing is used with.
    assert_stack_matches_checkpointing(make_layer, torch.randn(1024, 64, requires_grad=True))


def test_a_triton_kernel_in_its_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # The kernel is made for the interpreter as it is defined, so this is a module of its own.
    spec = importlib.util.find_spec("lowtide._check.softsign")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._BLOCK = 2**16
    assert_stack_matches_checkpointing(lambda: Layer(module.Softsign()), torch.randn(512, 32))
