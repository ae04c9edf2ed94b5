"""Every tolerance that the tests use, with its reason and the worst error measured.

An error is the largest absolute difference over the reference's largest magnitude, per result.
`pytest` prints the worst error of its run under each name; those here are the worse of an
AVX-512 Xeon's and an AVX2 EPYC's.
"""

from collections import defaultdict

TOLERANCES = {
    # A few float32 roundings per element; sums are merged in float64. Worst: 9.0e-6, through a
    # depthwise convolution and the layers on both its sides.
    "simd": 1e-5,
    # oneDNN's backward adds a channel up in float32 from end to end. Worst: 2.5e-5.
    "onednn": 1e-4,
    # With at most 2048 values per channel those sums are short. Worst: 3.2e-6.
    "onednn_small": 1e-5,
    # A mean of 1000 standard deviations is itself rounded by 1e-13 of one. Worst: 1.9e-13.
    "float64": 1e-10,
    # One rounding of the result, after float32 arithmetic. Worst: 3.8e-3 and 4.8e-4.
    "bfloat16": 2**-8 + 1e-5,
    "float16": 2**-11 + 1e-5,
    # Stock's own error on well-conditioned float32 input, plus ours. Worst: 2.6e-6.
    "stock": 2e-5,
    # Whole float64 models, where rounding differences grow from layer to layer. Worst: 3.0e-13.
    "model": 1e-10,
    # Float32 blocks of a few layers against float64, with each gradient on its own scale.
    "float32_block": 1e-4,
    # Float32 models of up to 40 layers against float64. Each layer's rounding is scaled up by the
    # next ones, in stock too, and a mistake in the order of ops shows as 1e-2 or more.
    # Worst: 4.8e-5.
    "float32_model": 1e-3,
    # Losses of a float32 network over several steps, in which a few values cross a ReLU's kink.
    # Worst: 2.1e-5.
    "fine_tuning": 1e-3,
}

# Limits on each element, for `torch.testing.assert_close`.
ELEMENTWISE = {
    # Float32 values near 1, each a few roundings from stock's.
    "float32": {"rtol": 1e-5, "atol": 1e-5},
    # Float64 results of PyTorch's samples, some of which are zero but for rounding.
    "float64": {"rtol": 1e-9, "atol": 1e-9},
    # The first losses of two float32 runs, before training has amplified their rounding.
    "first_losses": {"rtol": 1e-4, "atol": 0},
    "exact": {"rtol": 0, "atol": 0},
}
# Where the terms of a sum cancel, it may be off by this part of their magnitudes, in any order of
# adding them.
CANCELLATION = 2**-20
# Nearer to a kink than this, float32 and float64 may disagree about the side.
KINK_MARGIN = 1e-4

worst = defaultdict(float)
