"""Chooses the CUDA kernels that `values.cpp` wraps, and hands it their references."""

import atexit
import ctypes
import time
import warnings

import torch

from mockcuda import references, runtime

C = torch._C
# These touch no values, or only through `cudaMemcpyAsync`.
_LEFT_ALONE = {
    *("empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to"),
    *("_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"),
    *("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
# These launch kernels, although they are registered for all devices at once.
_COMPOSITE = {"aten::copy_", "aten::ldexp.Tensor", "aten::ldexp.out", "aten::ldexp_"}
# The host code of these reads values, or calls a library that the mock lacks.
_NO_HOST_CODE = (
    *("cum", "_index_put_impl_", "masked_scatter", "embedding_dense_backward", "sort", "topk"),
    *("median", "nanmedian", "randperm", "multinomial", "isin", "segment_reduce", "_fft_"),
    *("linalg_", "_linalg_", "cholesky", "_cholesky", "geqrf", "ormqr", "triangular_solve"),
    *("_embedding_bag_dense_backward",),
)

# For each wrapped op, what computes it.
COMPUTE = {}
_library = torch.library.Library("aten", "IMPL")


def register(library, op, compute):
    """Has `values.cpp` call `compute` in place of the CPU's kernel, while `library` lives."""
    blanks = [None if isinstance(it.type, C.TensorType) else 0 for it in op._schema.returns]

    def kernel(*args, **kwargs):
        with C.DisableTorchFunction():
            results = compute(*args, **kwargs)
        if len(blanks) < 2:
            return results
        return tuple(
            results[at] if at < len(results) and results[at] is not None else blank
            for at, blank in enumerate(blanks)
        )

    # PyTorch warns when a fault takes the place of a reference.
    with warnings.catch_warnings(action="ignore"):
        library.impl(op, kernel, "PrivateUse3", allow_override=True)


def _ops():
    for name in {*C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_COMPOSITE}:
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in _LEFT_ALONE:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                yield op


def install():
    torch.backends.cudnn.enabled = False
    C._cuda_sleep = lambda cycles: runtime.count_launch()
    # Autograd's device thread takes the interpreter's lock once more just after a backward, and
    # PyTorch aborts if Python has begun to exit by then.
    atexit.register(time.sleep, 0.1)
    wrap = ctypes.CDLL("libmockvalues.so").mock_wrap
    for op in _ops():
        names = (op._schema.name, op._schema.overload_name, str(op))
        has_host_code = not op.__name__.startswith(_NO_HOST_CODE)
        reference = references.find(op)
        widens = reference is not None or op.overloadpacket.__name__ in references.ACCUMULATING
        wrap(*map(str.encode, names), has_host_code, widens)
        COMPUTE[op] = reference or op
        if reference:
            register(_library, op, reference)
