"""A small FLUX under Lightning, with FP8, compiled blocks and a budget. Needs diffusers."""

import lightning
import lowtide
import torch
from diffusers import FluxTransformer2DModel

TOKENS = 512


class Flux(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = FluxTransformer2DModel(
            in_channels=16,
            num_layers=0,
            num_single_layers=8,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=64,
            pooled_projection_dim=64,
            axes_dims_rope=(8, 12, 12),
        )
        lowtide.fp8.convert(self.net)
        for block in self.net.single_transformer_blocks:
            block.compile(fullgraph=True)

    def training_step(self, image):
        with self.device:
            text, pooled, time = torch.randn(1, 13, 64), torch.randn(1, 64), torch.rand(1)
            noise, places = torch.randn_like(image), (torch.rand(TOKENS, 3), torch.zeros(13, 3))
        velocity = self.net(image.lerp(noise, time), text, pooled, time, *places).sample
        return (velocity - (noise - image)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def train(budget=None):
    torch.manual_seed(0)
    model, images = Flux(), torch.utils.data.DataLoader(torch.randn(4, TOKENS, 16))
    if budget:
        budget.attach(model)
    lightning.Trainer(max_epochs=1, devices=1, barebones=True).fit(model, images)
    return model.state_dict().values()


budget = lowtide.Budget(extra="min")
identical = all(map(torch.equal, train(), train(budget)))
print(budget.last)
print("The weights equal those of the same run without a budget:", identical)
assert identical
assert budget.last.peak_bytes < 0.6 * budget.last.plain_peak_bytes
