"""CUDA's fused attention, on the CPU.

Backward reads what a real kernel reads: the output, the log sums and the dropout seed that forward
returned. So a wrong replay of any of them shows in the gradients.
"""

import torch
from torch.nn import functional


def _per_head(q, shared):
    return shared.repeat_interleave(q.size(1) // shared.size(1), 1)


def _scale(q, scale):
    return q.size(-1) ** -0.5 if scale is None else scale


def _scores(q, k, bias, causal, scale):
    scores = (q * _scale(q, scale)) @ _per_head(q, k).mT
    if bias is not None:
        scores += bias
    if causal:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return scores


def _kept(shape, dropout, seed):
    generator = torch.Generator().manual_seed(int(seed))
    return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout)


def _forward(q, k, v, bias, dropout, causal, scale):
    scores = _scores(q, k, bias, causal, scale)
    # A row that may attend to nothing gives zeros.
    sums = scores.logsumexp(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    weights, seed = scores.sub_(sums).exp_(), None
    if dropout:
        seed = torch.randint(2**31, ())
        weights *= _kept(weights.shape, dropout, seed)
    return weights @ _per_head(q, v), sums[..., 0], seed


def _backward(grad, q, k, v, bias, out, sums, seed, dropout, causal, scale):
    weights = _scores(q, k, bias, causal, scale).sub_(sums[..., : q.size(2), None]).exp_()
    kept = _kept(weights.shape, dropout, seed) if dropout else 1
    grad_scores = weights * (grad @ _per_head(q, v).mT * kept - (grad * out).sum(-1, keepdim=True))
    scaled = grad_scores * _scale(q, scale)
    shared = (scaled.mT @ q, (weights * kept).mT @ grad)
    grad_k, grad_v = (it.unflatten(1, (k.size(1), -1)).sum(2) for it in shared)
    return scaled @ _per_head(q, k), grad_k, grad_v, grad_scores


def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, sums, seed = _forward(q, k, v, None, dropout, causal, scale)
    return out, sums, None, None, None, None, seed.expand(2) if dropout else None


def flash_backward(grad, q, k, v, out, sums, *rest, scale=None):
    *_, dropout, causal, state, _ = rest
    return _backward(grad, q, k, v, None, out, sums, state[0], dropout, causal, scale)[:3]


def efficient(q, k, v, bias, wants_sums, dropout=0.0, causal=False, *, scale=None):
    out, sums, seed = _forward(q, k, v, bias, dropout, causal, scale)
    return out, functional.pad(sums, (0, -q.size(2) % 32), value=torch.inf), seed, seed


def efficient_backward(
    grad, q, k, v, bias, out, sums, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    return _backward(grad, q, k, v, bias, out, sums, seed, dropout, causal, scale)
