"""Lightning in bf16 with accumulation and validation; then a plain loop over compiled blocks."""

import lightning
import torch
from common import Block, report, tower


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tower()

    def training_step(self, batch):
        return self.net(batch).float().square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning():
    model, batches = Regression(), torch.utils.data.DataLoader(torch.randn(4, 1024, 64))
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        max_epochs=1,
        accumulate_grad_batches=2,
        barebones=True,
    )
    report("Lightning", lambda: trainer.fit(model, batches, batches), model)


def with_compiled_blocks():
    model = tower()
    for index, block in enumerate(model):
        if isinstance(block, Block):
            model[index] = torch.compile(block, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for batch in torch.randn(3, 1024, 64):
            model(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    model(torch.randn(1024, 64)).sum().backward()  # The profiler is slow to watch a compile.
    report("compiled blocks", train, model)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


torch.manual_seed(0)
with_lightning()
with_compiled_blocks()
