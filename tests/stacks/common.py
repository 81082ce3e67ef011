"""What the scripts here share. Like users' scripts, they know nothing of a budget."""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from meter import peak_bytes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(64), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


def tower(depth=8):
    return nn.Sequential(nn.Linear(64, 64), *(Block() for _ in range(depth)), nn.Linear(64, 1))


def report(name, train, model):
    """Trains, and writes the peak and a digest of the weights into the folder `sys.argv[1]`."""
    peak = peak_bytes(train)
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        assert local.isfinite().all()
        digest.update(local.detach().reshape(-1).view(torch.uint8).numpy().tobytes())
    result = json.dumps({"peak": peak, "weights": digest.hexdigest()})
    Path(sys.argv[1], f"{name} {os.environ.get('RANK', '')}".strip()).write_text(result)
