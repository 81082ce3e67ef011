"""The built-in models. Each holds its own batch, and calling it gives the loss."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lowtide._torch import peaks


def _data(tensor: Tensor) -> Tensor:
    """It moves with the model, but is no part of its state."""
    return nn.Buffer(tensor, persistent=False)


class Stack(nn.ModuleList):
    """Blocks in a row, each of which a user would wrap in `torch.utils.checkpoint`."""

    checkpoints = False

    def forward(self, x: Any) -> Any:
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x


def set_checkpointing(model: nn.Module, is_on: bool) -> None:
    for module in model.modules():
        if isinstance(module, Stack):
            module.checkpoints = is_on


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Any:
        return x + self.branch(x)


class Regression(nn.Module):
    """Fits a network's output to noise of the input's shape."""

    def __init__(self, shape: tuple[int, ...], *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.inputs, self.targets = _data(torch.randn(shape)), _data(torch.randn(shape))

    def forward(self) -> Tensor:
        return F.mse_loss(self.layers(self.inputs).float(), self.targets)


def mlp(width: int, hidden: int, *after: nn.Module) -> Residual:
    up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return Residual(nn.LayerNorm(width), up, nn.GELU(), down, *after, nn.Dropout(0.1))


def on_rows(rows: int, width: int, blocks: Iterable[nn.Module]) -> Regression:
    return Regression((rows, width), nn.Linear(width, width), Stack(blocks))


class Gate(nn.Module):
    """A block that saves much and computes little."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(1 + torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.silu(x * self.gain))


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.drop = nn.LSTM(width, width, num_layers=2, dropout=0.3), nn.Dropout(0.3)

    def forward(self, x: Tensor) -> Any:
        return self.drop(self.lstm(x)[0])


class TwoStreams(nn.Module):
    """Two towers, one of them on a stream that is kept far behind the host."""

    def __init__(self, stream: torch.cuda.Stream, tower: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.stream, self.late, self.prompt = stream, tower(), tower()

    def forward(self, x: Tensor) -> Any:
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            peaks.stall_stream()
            late = self.late(x)
        prompt = self.prompt(x)
        current.wait_stream(self.stream)
        late.record_stream(current)
        return late * prompt


class Head(nn.Module):
    """A language model's head, with each kind of op that is tiled along a row."""

    def __init__(self, rows: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.blocks = Stack(mlp(width, 4 * width) for _ in range(2))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.hidden = _data(torch.randn(2, rows // 2, width))
        self.labels = _data(torch.randint(vocabulary, (2, rows // 2 - 1)))

    def forward(self) -> Tensor:
        logits = self.head(self.blocks(self.hidden))[:, :-1].float().tanh() * 30
        loss = F.cross_entropy(logits.flatten(0, 1), self.labels.flatten(), label_smoothing=0.1)
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
        total: Tensor = loss + entropy.mean()
        return total


@dataclass(frozen=True)
class Shape:
    """The sizes of a transformer and of its batch."""

    layers: int
    width: int
    hidden: int
    heads: int
    vocabulary: int
    batch: int
    length: int
    # For grouped-query attention: how many heads share their keys and values.
    group: int = 1


class Attention(nn.Module):
    def __init__(self, shape: Shape, dropout: float, is_decoder: bool) -> None:
        super().__init__()
        self.shape, self.dropout, self.is_decoder = shape, dropout, is_decoder
        widths = (shape.width, shape.width // shape.group, shape.width // shape.group, shape.width)
        self.q, self.k, self.v, self.out = (
            nn.Linear(shape.width, width, bias=not is_decoder) for width in widths
        )
        self.head_width = shape.width // shape.heads
        rates = torch.tensor(
            [1e4 ** (-it / self.head_width) for it in range(0, self.head_width, 2)]
        )
        angles = torch.outer(torch.arange(float(shape.length)), rates).repeat(1, 2)
        self.cos, self.sin = _data(angles.cos()), _data(angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * self.cos + torch.cat([-second, first], -1) * self.sin).to(x.dtype)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        if self.is_decoder:
            q, k = self.rotate(q), self.rotate(k)
        mixed = F.scaled_dot_product_attention(
            q, k, v, None, self.dropout, self.is_decoder, enable_gqa=self.shape.group > 1
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Bert(nn.Module):
    """BERT's encoder, with a classifier on the first token."""

    def __init__(self, shape: Shape, dropout: float = 0.1) -> None:
        super().__init__()
        width, hidden = shape.width, shape.hidden
        self.embed = nn.Embedding(shape.vocabulary, width)
        self.positions = nn.Parameter(torch.randn(shape.length, width))
        self.stem = nn.Sequential(nn.LayerNorm(width), nn.Dropout(dropout))
        self.blocks = Stack(
            nn.Sequential(
                Residual(Attention(shape, dropout, is_decoder=False), nn.Dropout(dropout)),
                nn.LayerNorm(width),
                Residual(
                    nn.Linear(width, hidden),
                    nn.GELU(),
                    nn.Linear(hidden, width),
                    nn.Dropout(dropout),
                ),
                nn.LayerNorm(width),
            )
            for _ in range(shape.layers)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        self.tokens = _data(torch.randint(shape.vocabulary, (shape.batch, shape.length)))

    def forward(self) -> Tensor:
        first = self.blocks(self.stem(self.embed(self.tokens) + self.positions))[:, 0]
        return F.cross_entropy(self.head(first), self.tokens[:, 0] % 2)


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class RmsNorm(nn.Module):
    """In separate ops, as Llama's own code has it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


class Llama(nn.Module):
    """Llama's decoder, with tied embeddings and the next-token loss."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.blocks = Stack(
            nn.Sequential(
                Residual(RmsNorm(shape.width), Attention(shape, 0.0, is_decoder=True)),
                Residual(RmsNorm(shape.width), SwiGlu(shape.width, shape.hidden)),
            )
            for _ in range(shape.layers)
        )
        self.norm = RmsNorm(shape.width)
        self.tokens = _data(torch.randint(shape.vocabulary, (shape.batch, shape.length)))

    def forward(self) -> Tensor:
        logits = F.linear(self.norm(self.blocks(self.embed(self.tokens))), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1), self.tokens.roll(-1, 1).flatten())


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _normed(inputs, width, 1),
            nn.ReLU(inplace=True),
            _normed(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _normed(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_same else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Any:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    """Channels last. With a `width` of 64 it is the standard network."""

    def __init__(self, width: int, batch: int, side: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(_normed(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.blocks, inputs = Stack(), width
        for stage, depth in enumerate((3, 4, 6, 3)):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                self.blocks.append(Bottleneck(inputs, width << stage, stride))
                inputs = 4 * width << stage
        self.head = nn.Linear(inputs, 1000)
        self.images = _data(torch.randn(batch, 3, side, side))
        self.labels = _data(torch.randint(1000, (batch,)))
        self.to(memory_format=torch.channels_last)

    def forward(self) -> Tensor:
        features = self.blocks(self.stem(self.images)).mean((2, 3))
        return F.cross_entropy(self.head(features), self.labels)


class UNetLevel(nn.Module):
    """One resolution of a U-Net, around `depth` lower ones."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()

        def stage() -> Stack:
            return Stack(
                Residual(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
                for _ in range(2)
            )

        self.before, self.after = stage(), stage()
        self.below = None
        if depth:
            down, up = (
                nn.Conv2d(width, 2 * width, 2, 2),
                nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
            )
            self.below = nn.Sequential(down, UNetLevel(2 * width, depth - 1), up)
            self.merge = nn.Conv2d(2 * width, width, 1)

    def forward(self, x: Tensor) -> Any:
        x = self.before(x)
        if self.below is not None:
            x = self.merge(torch.cat([x, self.below(x)], 1))
        return self.after(x)


def unet(width: int, batch: int, side: int) -> Regression:
    first, last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
    return Regression((batch, 3, side, side), first, UNetLevel(width, depth=2), last)
