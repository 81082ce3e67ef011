"""The recorder reads tensors' fields directly, and has to see what Python would say."""

import pytest
import torch
from harness import through
from lowtide._compat import header


@pytest.mark.cpu
def test_the_header_is_found_unless_hooks_are_off(monkeypatch):
    monkeypatch.delenv("LOWTIDE_NO_HOOK", raising=False)
    assert header.offset() is not None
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
