"""The recorder reads tensors' fields directly, and has to see what Python would say."""

import sys

import lowtide
import pytest
import torch
from harness import assert_identical, through
from lowtide._compat import header
from lowtide._torch import devices


@pytest.mark.cpu
def test_the_header_is_found_unless_hooks_are_off(monkeypatch):
    monkeypatch.delenv("LOWTIDE_NO_HOOK", raising=False)
    assert header.offset() is not None
    assert (header.internals() is not None) == (sys.platform != "win32")
    monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
    assert header.offset() is None


@pytest.mark.parametrize("rank", range(8))
def test_views_of_any_rank_are_rebuilt(rank):
    def view(x):
        return x[1:].view(3, *[2] * rank)[1].permute(tuple(reversed(range(rank))))

    through(lambda x: view(x).sin() * view(x.cos()), (1 + 3 * 2**rank,))


def test_tensors_that_differ_only_in_dtype_or_a_lazy_bit_are_told_apart():
    def mix(z):
        # The imaginary part of a conjugate is a real view with the negative bit.
        reals = [z.imag, z.conj().imag, z.real, z.real.detach().view(torch.int32)]
        return sum(it * z.real for it in reals[:3]) + (reals[3] % 7) * z.imag + z * z.conj()

    through(lambda z: mix(z) + mix(z * 3), (5, 3), dtype=torch.complex64)


def test_a_backward_in_inference_mode_gets_ordinary_tensors():
    def step(block):
        x = torch.randn(64, 64, requires_grad=True)
        with block:
            loss = (x * 2).sin().sin().sum()
            with torch.inference_mode():
                loss.backward()
        return x.grad

    assert_identical(step)


def test_a_version_outlives_its_tensor_and_is_shared_with_what_backward_gets():
    x = torch.randn(64, 64, requires_grad=True)
    with lowtide.Budget(extra="min"):
        y = (x * 2).add_(1).add_(1).sin()
        saved = y.grad_fn._saved_self
        assert saved._version == 2
        saved.detach().mul_(2)
        del saved
        with pytest.raises(RuntimeError, match="is at version 3; expected version 2"):
            y.sum().backward()


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, torch.dtype):
        return [torch.float64, torch.float16, torch.bfloat16]
    if isinstance(value, tuple):
        return [(True, True), (False, True), (False, False)]
    if isinstance(value, str):
        return ["ieee", "tf32"] if value in ("none", "ieee", "tf32") else ["cudnn", "native"]
    return list(type(value).__members__.values())[1:3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sys.platform != "linux", reason="settings are read through Python there")
def test_a_direct_getter_follows_its_setting():
    settings = devices.require(torch.get_default_device()).settings
    direct = [it for it in settings if it.direct]
    assert len(direct) >= len(settings) - 4
    for setting in direct:
        saved, codes = (setting.save or setting.get)(), {setting.get(): setting.direct.read()}
        try:
            for value in other_values(setting.get()):
                setting.set(value)
                assert (
                    codes.setdefault(setting.get(), setting.direct.read()) == setting.direct.read()
                )
        finally:
            setting.set(saved)
        assert len(set(codes.values())) == len(codes) > 1, setting.get
