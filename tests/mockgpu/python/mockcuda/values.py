"""Gives the mock GPU values, by wrapping each of PyTorch's CUDA kernels.

The kernel's real host code runs first. It checks the arguments, allocates the results and the
workspaces, and advances the generator. Then the CPU computes the op on the device's bytes, and the
results are copied in. Whatever a kernel would not write, such as padding, stays dirty.
"""

import contextlib
import itertools
import threading
import warnings

import torch

from mockcuda import references, runtime
from mockcuda.tensors import CPU, C, on_host, store, tensors_in, touch

# These touch no values, or only through `cudaMemcpyAsync`.
_LEFT_ALONE = {
    *("empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to"),
    *("_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice", "_use_cudnn_ctc_loss"),
}
# The host code of these reads values, or calls a library that the mock lacks.
_NO_HOST_CODE = (
    *("cum", "_index_put_impl_", "masked_scatter", "embedding_dense_backward", "sort", "topk"),
    *("median", "nanmedian", "randperm", "multinomial", "linalg_", "_linalg_", "_fft_"),
)
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# A computation on the CPU is hidden from autograd, autocast and every mode.
_INCLUDED = C.DispatchKeySet(C.DispatchKey.BackendSelect)
_EXCLUDED = (
    C._dispatch_keyset_full_after(C.DispatchKey.PythonDispatcher)
    - C._dispatch_keyset_full_after(C.DispatchKey.Python)
    - C.DispatchKeySet(C.DispatchKey.Conjugate)
    - C.DispatchKeySet(C.DispatchKey.Negative)
    - C.DispatchKeySet(C.DispatchKey.ZeroTensor)
    - C.DispatchKeySet(C.DispatchKey.BackendSelect)
)

KERNELS = {}
_library = torch.library.Library("aten", "IMPL")
_drawing = threading.RLock()
_captured_draws = itertools.count()


class _Dry(threading.local):
    """The block in which host code runs: what it launches and copies moves nothing."""

    is_on = False

    def __enter__(self):
        self.is_on = True
        runtime.set_dry(True)

    def __exit__(self, *exception):
        self.is_on = False
        runtime.set_dry(False)


_dry = _Dry()


class Kernel:
    def __init__(self, op):
        self.op, self.name = op, str(op).encode()
        self.host_code = torch.library.get_kernel(op, "CUDA")
        self.compute = references.find(op) or self._compute_as_the_cpu_does
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.waits = not _WAITS.isdisjoint(op.tags)
        self.has_host_code = not (self.waits or op.__name__.startswith(_NO_HOST_CODE))
        declared = list(enumerate(op._schema.arguments))
        self.tensor_places = [at for at, it in declared if isinstance(it.type, C.TensorType)]
        self.written = [(at, it.name) for at, it in declared if it.is_write]
        self.outs = [it.name for _, it in declared if it.is_out]

    def __call__(self, keys, *args, **kwargs):
        with C.DisableTorchFunction():
            if _dry.is_on:
                result = self._run_host_code(keys, args, kwargs)
                # A temporary may lie in a block that another stream is still using.
                touch([result], self.name, writes=True)
                return result
            # These come first, because the host code of a copy ends by waiting for it.
            written = [args[at] if at < len(args) else kwargs.get(it) for at, it in self.written]
            touch(written, self.name, writes=True)
            read = [it for it in (*args, *kwargs.values()) if all(it is not w for w in written)]
            touch(read, self.name, writes=False)
            with self._seeded(args, kwargs) if self.is_random else contextlib.nullcontext():
                result = self._run(keys, args, kwargs)
            if not written or self.outs or isinstance(result, tuple):
                touch(result if isinstance(result, tuple) else [result], self.name, writes=True)
            return result

    def _run(self, keys, args, kwargs):
        if not self.has_host_code:
            return self._run_without_host_code(args, kwargs)
        try:
            with _dry:
                result = self._run_host_code(keys, args, kwargs)
        except RuntimeError as error:
            # PyTorch compiles some kernels at their first use, with more of the driver.
            if "undefined symbol: cu" not in str(error):
                raise
            return self._run_without_host_code(args, kwargs)
        with C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
            computed = self._compute(args, kwargs)
            for made, value in zip(_flat(result), _flat(computed), strict=False):
                if isinstance(made, torch.Tensor) and value is not None and made.numel():
                    store(made, value)
        return result

    def _numbers_in(self, args):
        """A number that stands for a tensor reaches a Python kernel unwrapped."""
        places = (at for at in self.tensor_places if at < len(args))
        return [at for at in places if isinstance(args[at], int | float | complex)]

    def _run_host_code(self, keys, args, kwargs):
        if numbers := self._numbers_in(args):
            args = list(args)
            with C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
                for at in numbers:
                    dtype = torch.result_type(next(tensors_in(args), args[at]), args[at])
                    args[at] = torch.ones((), dtype=dtype, device=CPU)
        return self.host_code.call_boxed(keys, *args, **kwargs)

    def _compute(self, args, kwargs):
        return self.compute(*map(on_host, args), **{key: on_host(it) for key, it in kwargs.items()})

    def _compute_as_the_cpu_does(self, *args, **kwargs):
        op = self.op.overloadpacket if self._numbers_in(args) else self.op
        return op(*args, **kwargs)

    def _run_without_host_code(self, args, kwargs):
        """One launch, with results that take their sizes from the CPU's."""
        with _dry:
            runtime.launch()
        if self.is_random and not runtime.is_capturing():
            generator = _generator_in(args, kwargs)
            generator.set_offset(generator.get_offset() + 4)
        with C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
            if self.waits:
                torch.cuda.current_stream().synchronize()
            # An alias cannot grow, as an `out` argument may have to.
            blanks = {it: torch.empty(0, dtype=kwargs[it].dtype, device=CPU) for it in self.outs}
            computed = self._compute(args, kwargs | blanks)
            if self.written and not self.outs:
                return args[0] if isinstance(computed, torch.Tensor) else computed
            outs = [kwargs[it] for it in self.outs]
            if isinstance(computed, tuple):
                return tuple(itertools.starmap(_upload, itertools.zip_longest(computed, outs)))
            return _upload(computed, *outs)

    @contextlib.contextmanager
    def _seeded(self, args, kwargs):
        """Makes the CPU's draws a function of the device generator's seed and offset."""
        if runtime.is_capturing():
            position = (next(_captured_draws),)
        else:
            generator = _generator_in(args, kwargs)
            position = (generator.initial_seed(), generator.get_offset())
        with _drawing:
            with C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
                state = torch.default_generator.get_state()
            torch.default_generator.manual_seed(hash(position) % 2**32)
            try:
                yield
            finally:
                with C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
                    torch.default_generator.set_state(state)


def _generator_in(args, kwargs):
    given = (it for it in (*args, *kwargs.values()) if isinstance(it, torch.Generator))
    return next(given, torch.cuda.default_generators[0])


def _flat(results):
    if not isinstance(results, tuple | list):
        return [results]
    return [it for result in results for it in _flat(result)]


def _upload(value, out=None):
    if isinstance(value, list):
        return [_upload(it) for it in value]
    if not isinstance(value, torch.Tensor):
        return value
    # In deterministic mode, new memory is filled by a kernel.
    with _dry:
        out = torch.empty_like(value, device="cuda") if out is None else out.resize_(value.shape)
    store(out, value)
    return out


def _sleep(cycles):
    with _dry:
        runtime.launch()


def install():
    torch.backends.cudnn.enabled = False
    C._cuda_sleep = _sleep
    names = {*C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"}
    # PyTorch warns that a kernel is being replaced.
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(it.removeprefix("aten::") for it in names if it.startswith("aten::")):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if packet not in _LEFT_ALONE and not op.is_view:
                KERNELS[op] = Kernel(op)
                _library.impl(op, KERNELS[op], "CUDA", with_keyset=True)
