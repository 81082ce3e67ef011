"""Training runs that take their device as an argument, for the mock GPU and for `estimate`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Encoder(nn.Module):
    def __init__(self, width=512, depth=4, words=8192, checkpoints=False, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, **options)
            for _ in range(depth)
        )
        self.checkpoints = checkpoints

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Pretrained(nn.Module):
    """An architecture from `transformers`, with random weights."""

    def __init__(self, family, **options):
        import transformers

        super().__init__()
        sizes = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
        config = transformers.AutoConfig.for_model(family, **{**sizes, **options})
        auto = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
        self.model = getattr(transformers, auto).from_config(config)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def training(build, shape=(8, 512), dtype=None, steps=2, around=torch.enable_grad, **options):
    """A function of a device that trains `build()` with AdamW, each step inside `around()`."""

    def train(device):
        with device:
            model = build()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(steps):
            tokens = torch.zeros(shape, dtype=torch.long, device=device)
            with around():
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = model(tokens)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return train
