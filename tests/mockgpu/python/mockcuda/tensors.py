"""The bytes of device tensors: seen from the CPU, and reported to the check of stream order."""

import torch

from mockcuda import runtime

C, CPU = torch._C, torch.device("cpu")
# Unlike `data_ptr`, this leaves a copy-on-write storage shared, and lowtide does not watch it.
address_of = C.TensorBase.const_data_ptr


def tensors_in(values):
    """The tensors among an op's arguments or results, where lists do not nest."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (it for it in value if isinstance(it, torch.Tensor))


def _extent(tensor):
    """The bytes from the first element to the last; and the pitch and width of rows with gaps."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes, 0, 0
    width = span = tensor.itemsize
    pitch = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            width, pitch = span, stride * tensor.itemsize
            span += (size - 1) * pitch
    return (span, pitch, width) if width < pitch else (span, 0, 0)


def touch(values, op_name, writes):
    """Reports an access on the current stream to each tensor that is on the device or pinned."""
    stream = C._cuda_getCurrentRawStream(0)
    for tensor in tensors_in(values):
        if tensor.layout is torch.strided:
            address = address_of(tensor)
            if tensor.is_cuda or (tensor.dim() and runtime.is_pinned(address)):
                runtime.access(stream, op_name, address, *_extent(tensor), writes)


def on_host(value):
    """An argument as a CPU kernel takes it. A tensor keeps its bytes."""
    if isinstance(value, torch.Tensor):
        return _alias(value) if value.is_cuda else value
    if isinstance(value, list):
        return [on_host(it) for it in value]
    if isinstance(value, torch.device):
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _alias(tensor):
    size = _extent(tensor)[0]
    if not size:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = C._construct_storage_from_data_pointer(address_of(tensor), CPU, size)
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(storage, 0, tensor.shape, tensor.stride())
    if tensor.is_conj():
        C._set_conj(alias, True)
    if tensor.is_neg():
        C._set_neg(alias, True)
    return alias


def store(target, value):
    """Writes a CPU kernel's result to the device, unless it was computed in place."""
    if value.numel() and address_of(target) != address_of(value):
        on_host(target).copy_(value.reshape(target.shape))
