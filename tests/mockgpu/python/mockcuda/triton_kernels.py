"""Lets Inductor compile for the mock GPU. Triton builds each kernel for the card, and none runs."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def counted():
    """Yields a list that gets the name of each Triton kernel that would have been launched."""
    from torch._inductor import config, utils
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    names = []
    with (
        utils.fresh_cache(),
        config.patch(compile_threads=1),
        mock.patch("triton.backends.nvidia.driver.CudaUtils"),
        mock.patch.multiple(
            CachingAutotuner,
            precompile=lambda kernel, *args, **kwargs: kernel._precompile_worker(),
            run=lambda kernel, *args, **kwargs: names.append(kernel.fn.__name__),
        ),
    ):
        yield names
