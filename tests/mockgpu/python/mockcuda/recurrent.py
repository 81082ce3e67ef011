"""CUDA's fused LSTM and GRU cells, on the CPU. The workspace carries the gates to backward."""

import torch


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    take, keep, new, show = gates.chunk(4, 1)
    take, keep, new, show = take.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    next_cell = keep * cell + take * new
    return show * next_cell.tanh(), next_cell, torch.cat([take, keep, new, show], 1)


def lstm_backward(grad_hidden, grad_cell, cell, next_cell, workspace, has_bias):
    take, keep, new, show = workspace.chunk(4, 1)
    grad_hidden, grad_cell = (0 if it is None else it for it in (grad_hidden, grad_cell))
    squashed = next_cell.tanh()
    grad_cell = grad_cell + grad_hidden * show * (1 - squashed**2)
    parts = [
        grad_cell * new * take * (1 - take),
        grad_cell * cell * keep * (1 - keep),
        grad_cell * take * (1 - new**2),
        grad_hidden * squashed * show * (1 - show),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, grad_cell * keep, grad_gates.sum(0)


def gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def gru_backward(grad, workspace, has_bias):
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, 1)
    grad_new = grad * (1 - keep) * (1 - new**2)
    grad_keep = grad * (hidden - new) * keep * (1 - keep)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_input = torch.cat([grad_reset, grad_keep, grad_new], 1)
    grad_hidden = torch.cat([grad_reset, grad_keep, grad_new * reset], 1)
    return grad_input, grad_hidden, grad * keep, grad_input.sum(0), grad_hidden.sum(0)
