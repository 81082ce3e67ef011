"""FP8 training of a small FLUX at batch 1 with 13 text tokens. Needs diffusers.

The `meta` device applies the shape rules of CUDA's FP8 kernels, so no GPU is needed to see them.
"""

import lowtide
import torch
from diffusers import FluxTransformer2DModel


def flux(device):
    torch.manual_seed(0)
    with torch.device(device):
        model = FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=2,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=64,
            pooled_projection_dim=64,
            axes_dims_rope=(8, 12, 12),
        )
        image, text, pooled = torch.randn(1, 36, 16), torch.randn(1, 13, 64), torch.randn(1, 64)
        inputs = image, text, pooled, torch.rand(1), torch.rand(36, 3), torch.zeros(13, 3)
    model.enable_gradient_checkpointing()
    return model, lambda: (model(*inputs).sample - image).square().mean()


# The weight gradient of a modulation layer sums over the batch, which here is one row.
with torch.device("meta"):
    grad, x = (torch.empty(1, size, dtype=torch.float8_e4m3fn) for size in (18432, 3072))
    try:
        torch._scaled_mm(grad.t().contiguous(), x, torch.ones(()), torch.ones(()))
    except RuntimeError as error:
        print("PyTorch's FP8 matmul:", error)
    else:
        raise AssertionError("PyTorch accepted a single row")

for recipe in ("tensorwise", "rowwise"):
    model, loss = flux("meta")
    lowtide.fp8.convert(model, recipe=recipe)
    loss().backward()
    assert all(it.grad.shape == it.shape for it in model.single_transformer_blocks.parameters())
    print(f"lowtide, {recipe}: forward and backward pass under the same rules")

model, loss = flux("cpu")
print(lowtide.fp8.convert(model, recipe="rowwise"))
optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
for _ in range(20):
    losses.append(loss())
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"The loss fell from {losses[0].item():.2f} to {losses[-1].item():.2f} in 20 steps.")
assert losses[-1] < losses[0] / 2
