"""The other norms as they are defined, in plain loops."""

import copy

import torch
from helpers import formula
from torch import nn


class Exact(nn.Module):
    """A layer of ours, with its options, on the formula. It takes the layer's state dict."""

    def __init__(self, layer):
        super().__init__()
        layer = copy.deepcopy(layer).double()
        self.options = (layer.ghost_batch_size, layer.renorm, layer.momentum)
        self.weight, self.bias = layer.parameters()
        for name, buffer in layer.named_buffers():
            self.register_buffer(name, buffer)
        self.train(layer.training)

    def forward(self, x, mask=None):
        if mask is not None:
            rows = x.movedim(1, -1)
            return torch.zeros_like(rows).index_put((mask,), self(rows[mask])).movedim(-1, 1)
        size = self.options[0] if self.training and self.options[0] else len(x)
        starts = list(range(0, max(len(x) // size, 1) * size, size))
        return torch.cat([self._run(run) for run in x.tensor_split(starts[1:])])

    def _run(self, x):
        _, renorm, momentum = self.options
        weight, bias = self.weight, self.bias
        if self.training and renorm:
            var, mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
            deviation = (self.running_var + 1e-5).sqrt()
            r = ((var + 1e-5).sqrt() / deviation).clamp(1 / renorm[0], renorm[0])
            d = ((mean - self.running_mean) / deviation).clamp(-renorm[1], renorm[1])
            weight, bias = weight * r, weight * d + bias
        self.num_batches_tracked += self.training
        momentum = momentum or 1 / max(int(self.num_batches_tracked), 1)
        statistics = (self.running_mean, self.running_var)
        return formula(x, *statistics, weight, bias, self.training, momentum)
