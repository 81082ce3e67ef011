"""Losses on logits, as trainers write them. Each takes a `Batch`, and the logits of its model."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn


@dataclasses.dataclass
class Batch:
    """Hidden states and labels, with a head to train and a frozen one."""

    sequences: int = 4
    length: int = 65
    vocabulary: int = 2053
    width: int = 16
    dtype: torch.dtype = torch.float32
    bias: bool = False

    def __post_init__(self):
        torch.manual_seed(0)
        shape = (self.sequences, self.length)
        self.hidden = torch.randn(*shape, self.width, dtype=torch.float32).to(self.dtype)
        self.hidden.requires_grad_()
        self.head, self.frozen = (
            nn.Linear(self.width, self.vocabulary, bias=self.bias).to(self.dtype) for _ in range(2)
        )
        self.tokens = torch.randint(self.vocabulary, shape)
        self.mask = torch.rand(shape) < 0.8
        self.labels = self.tokens.masked_fill(~self.mask, -100)
        self.weights = torch.randint(1, 4, (self.vocabulary,)) / 3

    def logits(self):
        return self.head(self.hidden)

    def teacher(self):
        with torch.no_grad():
            return self.frozen(self.hidden)

    def take_gradients(self):
        leaves = [self.hidden, *self.head.parameters()]
        gradients = [it.grad for it in leaves]
        for leaf in leaves:
            leaf.grad = None
        return gradients

    def train(self, loss_of):
        loss = loss_of(self, self.logits())
        loss.backward()
        return [loss, *self.take_gradients()]


def upcast(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def cross_entropy(batch, logits, **options):
    return F.cross_entropy(upcast(logits).flatten(0, 1), batch.labels.flatten(), **options)


def summed(batch, logits):
    return cross_entropy(batch, logits, reduction="sum") / batch.mask.sum()


def unreduced(batch, logits):
    return (cross_entropy(batch, logits, reduction="none") * batch.tokens.flatten()).mean() / 1000


def smoothed(batch, logits):
    return cross_entropy(batch, logits, label_smoothing=0.1)


def weighted(batch, logits):
    return cross_entropy(batch, logits, weight=batch.weights.to(upcast(batch.hidden).dtype))


def shifted(batch, logits):
    logits = upcast(logits)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, batch.vocabulary), batch.labels[:, 1:].flatten())


def capped(batch, logits):
    return cross_entropy(batch, torch.tanh(logits / 3.0) * 3.0)


def unpadded(batch, logits):
    return F.cross_entropy(upcast(logits[..., :-5]).flatten(0, 1), batch.tokens.flatten() // 2)


def masked(batch, logits):
    return F.cross_entropy(upcast(logits[batch.mask]), batch.tokens[batch.mask])


def indexed(batch, logits):
    rows = upcast(logits).log_softmax(-1).flatten(0, 1)
    return -rows[torch.arange(len(rows)), batch.tokens.flatten()].mean()


def with_z_loss(batch, logits):
    return cross_entropy(batch, logits) + 0.01 * upcast(logits).logsumexp(-1).square().mean()


def trainer_smoothed(batch, logits):
    """As the `LabelSmoother` of transformers."""
    negated = -F.log_softmax(upcast(logits)[..., :-1, :].contiguous(), dim=-1)
    picked = negated.gather(-1, batch.tokens[:, 1:, None])
    total = negated.sum(-1, keepdim=True)
    return 0.9 * picked.mean() + 0.1 * total.mean() / batch.vocabulary


def with_metrics(batch, logits):
    """As supervised fine-tuning logs its accuracy and entropy."""
    loss = cross_entropy(batch, logits)
    with torch.no_grad():
        accuracy = (logits[..., :-1, :].contiguous().argmax(-1) == batch.tokens[:, 1:]).sum()
        parts = (F.log_softmax(it, -1) for it in logits.reshape(-1, batch.vocabulary).split(128))
        entropy = torch.cat([-(it.exp() * it).sum(-1) for it in parts]).mean()
    return loss + entropy + accuracy / 1000


def _log_likelihoods(batch, logits):
    picked = upcast(logits)[:, :-1].log_softmax(-1).gather(2, batch.tokens[:, 1:, None])
    return (picked.squeeze(2) * batch.mask[:, 1:]).sum(-1)


def dpo(batch, logits):
    margins = _log_likelihoods(batch, logits) - _log_likelihoods(batch, batch.teacher())
    chosen, rejected = margins.chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(batch, logits):
    """It scales a slice in place, and takes the sequences one by one."""
    logits = upcast(logits)[:, :-1][:, -60:].div_(0.7)
    tokens = batch.tokens[:, -60:]
    picked = logits.gather(-1, tokens[..., None]).squeeze(-1)
    log_probs = picked - torch.stack([torch.logsumexp(it, -1) for it in logits])
    advantages = torch.linspace(-1, 2, batch.sequences)[:, None]
    return -((log_probs - log_probs.detach()).exp() * advantages).mean()


def distilled(batch, logits):
    student = F.log_softmax(upcast(logits) / 2, -1)
    teacher = F.softmax(upcast(batch.teacher()) / 2, -1)
    return F.kl_div(student, teacher, reduction="batchmean")


def distilled_by_token(batch, logits):
    student, teacher = (upcast(it).log_softmax(-1) for it in (logits, batch.teacher()))
    terms = F.kl_div(student, teacher, reduction="none", log_target=True)
    return (terms.sum(-1) * batch.mask).mean() + cross_entropy(batch, logits)


def entropy(batch, logits):
    logits = upcast(logits)
    return (logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)).mean()


def by_hand(batch, logits):
    logits = upcast(logits)
    lowered = logits - logits.max(-1, keepdim=True).values
    return (
        lowered.exp().sum(-1).log() - lowered.gather(-1, batch.tokens[..., None])[..., 0]
    ).mean()


def top_k(batch, logits):
    teacher, words = upcast(batch.teacher()).softmax(-1).topk(8)
    return -(teacher * upcast(logits).log_softmax(-1).gather(-1, words)).sum(-1).mean()


ALL = [
    *(cross_entropy, summed, unreduced, smoothed, weighted, shifted, capped, unpadded, masked),
    *(indexed, with_z_loss, trainer_smoothed, with_metrics, dpo, grpo, distilled),
    *(distilled_by_token, entropy, by_hand, top_k),
]
