"""The cases that train under no budget: checksums and packing, transfers, and an audit."""

import contextlib
import io
import math

import torch

import lowtide
from lowtide._check import evidence, machine, models, training
from lowtide._torch import storages

# Less than a word, whole words, and two sizes with a ragged end.
_SIZES = (7, 4096, 4099, 2**22 + 13)


def checksums(target: machine.Target) -> evidence.Claims:
    torch.manual_seed(0)
    claims, digest_device = [], torch.empty(0, device=target.device).device
    for size in _SIZES:
        data = torch.randint(256, (size,), dtype=torch.uint8)
        digest = _checksum(data, target.device)
        is_same = torch.equal(digest, _checksum(data, torch.device("cpu")))
        if all(map(storages.has_usual_checksums, (digest_device, torch.device("cpu")))):
            claims.append((f"the checksum of {size} bytes equals the CPU's", is_same))
        for place, bit in ((0, 0), (size // 2, 7), (size - 1, 7)):
            changed = data.clone()
            changed[place] ^= 1 << bit
            is_seen = not torch.equal(digest, _checksum(changed, target.device))
            claims.append((f"the checksum sees bit {bit} of byte {place} of {size} flip", is_seen))
    claims.append(("a page of checksums sees one bit flip", _sees_flip_in_page(digest_device)))
    mask = torch.rand(2**20) < 0.5
    with evidence.plain_pytorch():
        there = mask.to(target.device)
    packed, on_host = (storages.pack_booleans(it.untyped_storage()) for it in (there, mask))
    is_restored = torch.equal(_bytes(storages.unpack_booleans(packed)), mask.view(torch.uint8))
    claims.append(("a packed mask equals the CPU's", torch.equal(_bytes(packed), _bytes(on_host))))
    claims.append(("an unpacked mask equals the original", is_restored))
    return evidence.Claims(claims)


def _sees_flip_in_page(device: torch.device) -> bool:
    def closed(data: torch.Tensor) -> torch.Tensor:
        page, *_ = storages.open_page(device, 32, 1024)
        storages.checksum(data.to(device).untyped_storage(), page, 1024)
        return storages.close_page(page).cpu()

    data = torch.randint(256, (2**16,), dtype=torch.uint8)
    changed = data.clone()
    changed[-1] ^= 1
    return torch.equal(closed(data), closed(data)) and not torch.equal(
        closed(data), closed(changed)
    )


def _checksum(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    with evidence.plain_pytorch():
        there = data.to(device)
    return storages.checksum(there.untyped_storage()).cpu()


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()


@evidence.plain_pytorch()
def transfers(target: machine.Target) -> evidence.Transfers:
    device, size = target.device, (256 if target.is_large else 16) * 2**20
    if device.type == "cpu":
        raise evidence.Skip("the CPU is the host")
    is_cuda = device.type == "cuda"
    there = torch.ones(size, dtype=torch.uint8, device=device)
    here = torch.ones(size, dtype=torch.uint8, pin_memory=is_cuda)
    found = evidence.Transfers(
        size,
        machine.best_seconds(lambda: here.copy_(there, non_blocking=is_cuda), device),
        machine.best_seconds(lambda: there.copy_(here, non_blocking=is_cuda), device),
    )
    if not is_cuda:
        return found
    stream = torch.cuda.Stream()
    square = torch.ones((2048, 2048) if target.is_large else (512, 512), device=device)
    # About as long as the copy, so that a perfect overlap would halve the time.
    count = math.ceil(found.to_host_seconds / machine.best_seconds(lambda: square @ square, device))

    def compute() -> None:
        for _ in range(count):
            torch.mm(square, square)

    def together() -> None:
        with torch.cuda.stream(stream):
            here.copy_(there, non_blocking=True)
        compute()

    found.compute_seconds = machine.best_seconds(compute, device)
    found.together_seconds = machine.best_seconds(together, device)
    return found


def audit(target: machine.Target) -> evidence.Audited:
    """A finding may be true, so the gradients are also compared with the CPU's, without lowtide."""
    shape = models.Shape(2, 64, 256, 2, vocabulary=256, batch=4, length=32)
    job = training.Job(target, lambda: models.Bert(shape, dropout=0.0))
    with evidence.plain_pytorch():
        reference = job.build().cpu().double()
        reference().backward()
        error = training.relative_error(job.gradients(), training.flat_gradients(reference))
        model = job.build()
    optimizer = torch.optim.AdamW(model.parameters())
    # The findings go into the table, and need not be announced as well.
    with contextlib.redirect_stderr(io.StringIO()), lowtide.audit() as audited:
        job.backward(model)
        optimizer.step()
    return evidence.Audited(audited.checked, [str(it) for it in audited.findings], error)
