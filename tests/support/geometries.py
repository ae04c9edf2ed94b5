"""Random dense convolutions."""

from torch import nn


def random_convolution(draw, groups=(1, 1, 1, 2, 5), ranks=(1, 2, 2, 3), widths=None):
    """A module, and the shape of an input for it."""
    rank, transposed, groups = draw.choice(ranks), draw.random() < 0.3, draw.choice(groups)
    sizes = {1: [1, 2, 3, 4, 5, 8, 11, 39], 2: [1, 2, 3, 3, 4, 5, 7], 3: [1, 2, 3]}[rank]
    size = [draw.choice(sizes) for _ in range(rank)]
    stride = [draw.choice([1, 1, 2, 3]) for _ in size]
    dilation = [draw.choice([1, 1, 1, 2, 3 if rank > 1 else 7]) if k < 9 else 1 for k in size]
    dilation = [min(d, 3) if s > 1 else d for d, s in zip(dilation, stride, strict=True)]
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    options = {"padding": [draw.randint(0, span) for span in spans], "dilation": dilation}
    if transposed:
        options["padding"] = [draw.randint(0, (span - 1) // 2) for span in spans]
        options["output_padding"] = [draw.randrange(s) for s in stride]
    elif max(stride) == 1 and draw.random() < 0.4:
        options["padding"] = "same"
    # torch's own gradient is unsafe for a strided 1 x 1 filter with few channels.
    widths = widths or ([16, 24, 40] if max(size) == 1 else [2, 3, 8, 16, 17, 40, 70 // groups])
    inputs, outputs = (draw.choice(widths) * groups for _ in range(2))
    cls = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    conv = cls(inputs, outputs, size, stride, groups=groups, bias=draw.random() < 0.5, **options)
    extra = {1: [3, 20, 150], 2: [2, 7, 22], 3: [2, 5]}[rank]
    sides = [draw.choice(extra) + (-1 if transposed else span) for span in spans]
    return conv, (draw.randint(3, 4), inputs, *sides)
