"""Writes the source of networks at random, from the motifs that real ones are made of."""

import random
from typing import NamedTuple

HEAD = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

def opaque(x):
    return x
"""
MOTIFS = ["unit"] * 3 + ["block"] * 4 + ["gate", "joined", "joined", "pool", "speech", "nested"]


class Value(NamedTuple):
    name: str
    channels: int


class Network:
    """Every op keeps the sides, so any two values can be added or joined."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.rank, self.classes = draw.choice([1, 2, 2, 2, 3]), []
        self.norms = draw.choice([["batch"]] * 3 + [["group"], ["batch", "group", "instance"]])
        sides = [(41,), (draw.randint(5, 9), draw.randint(6, 13)), (3, 5, 6)][self.rank - 1]
        self.shape = (draw.choice([2, 3, 5]), self.width(), *sides)
        self.name, _ = Class(self).write(self.shape[1], depth=1)
        self.source = HEAD + "".join(self.classes)

    def width(self):
        return self.draw.choice([16, 16, 16, 32, 5, 19])


class Class:
    def __init__(self, network):
        self.network, self.draw, self.rank = network, network.draw, network.rank
        self.members, self.lines, self.seen = [], [], []

    def write(self, channels, depth):
        """Returns the class's name, and the channels of its output."""
        self.depth, value = depth, Value("x", channels)
        for _ in range(self.draw.randint(1, 2 + 2 * depth)):
            self.seen.append(value)
            value = getattr(self, self.draw.choice(MOTIFS))(value)
        others = self.draw.sample(self.seen, self.draw.choice([0, 0, 1]))
        names = [each.name for each in (value, *others)]
        self.lines.append(f"return [{', '.join(names)}]" if depth else f"return {value.name}")
        name, indented = f"Net{len(self.network.classes)}", "\n        ".join
        self.network.classes.append(
            f"\nclass {name}(nn.Module):\n    def __init__(self):\n"
            f"        {indented(['super().__init__()', *self.members])}\n"
            f"    def forward(self, x):\n        {indented(self.lines)}\n"
        )
        return name, value.channels

    def member(self, code):
        self.members.append(f"self.m{len(self.members)} = {code}")
        return f"self.m{len(self.members) - 1}"

    def assign(self, expression, channels):
        value = Value(f"v{len(self.lines)}", channels)
        self.lines.append(f"{value.name} = {expression}")
        if self.draw.random() < 0.08:
            looks = ["opaque({})", "self.kept = {}", "assert {}.shape[1] > 1", "{}.sum().item()"]
            self.lines.append(
                self.draw.choice(looks).format(self.draw.choice([value, *self.seen])[0])
            )
        return value

    def apply(self, code, value, channels=None):
        return self.assign(f"{self.member(code)}({value.name})", channels or value.channels)

    def conv(self, value, channels=None):
        inputs, outputs = value.channels, channels or self.network.width()
        windows = ["1", "1", "3, 1, 1", "3, 1, 1", "3, 1, 2, dilation=2"]
        window = self.draw.choice(windows + [f"3, 1, 1, groups={inputs}"] * (inputs == outputs))
        kind = "Transpose" * (self.draw.random() < 0.1)
        return self.apply(
            f"nn.Conv{kind}{self.rank}d({inputs}, {outputs}, {window})", value, outputs
        )

    def norm(self, value):
        codes = {
            "batch": f"nn.BatchNorm{self.rank}d({value.channels})",
            "group": f"nn.GroupNorm({1 + 3 * (value.channels % 4 == 0)}, {value.channels})",
            "instance": f"nn.InstanceNorm{self.rank}d({value.channels}, affine=True)",
        }
        return self.apply(codes[self.draw.choice(self.network.norms)], value)

    def activation(self, value):
        codes = ["nn.ReLU()", "nn.ReLU(True)", "nn.SiLU()", "nn.GELU()", "nn.Identity()"]
        return self.apply(
            self.draw.choice([*codes, "nn.LeakyReLU(0.2, True)", "nn.PReLU()"]), value
        )

    # The motifs.

    def unit(self, value):
        return self.activation(self.norm(self.conv(value)))

    def speech(self, value):
        return self.norm(self.activation(self.conv(value)))

    def block(self, value):
        projects = self.draw.random() < 0.25
        channels = self.network.width() if projects else value.channels
        main = self.norm(self.conv(self.unit(value), channels))
        shortcut = self.norm(self.conv(value, channels)) if projects else value
        if self.draw.random() < 0.5:
            self.lines.append(f"{main.name} += {shortcut.name}")
        else:
            main = self.assign(" + ".join(self.draw.sample([main[0], shortcut[0]], 2)), channels)
        return self.apply(
            self.draw.choice(["nn.ReLU(True)"] * 3 + ["nn.Identity()", "nn.SiLU()"]), main
        )

    def gate(self, value):
        value = self.unit(value)
        pool = self.member(f"nn.AdaptiveAvgPool{self.rank}d(1)")
        mean = f"{value.name}.mean({tuple(range(2, 2 + self.rank))}, keepdim=True)"
        mean = self.draw.choice([mean, f"{pool}({value.name})"])
        return self.assign(f"{value.name} * torch.sigmoid({mean})", value.channels)

    def joined(self, value):
        parts = [self.conv(value, 16), *self.draw.choices(self.seen, k=self.draw.randint(1, 2))]
        names = ", ".join(part.name for part in parts)
        whole = self.assign(f"torch.cat([{names}], 1)", sum(part.channels for part in parts))
        return self.conv(self.activation(self.norm(whole)) if self.draw.random() < 0.7 else whole)

    def pool(self, value):
        return self.apply(f"nn.AvgPool{self.rank}d(3, 1, 1)", self.unit(value))

    def nested(self, value):
        if not self.depth:
            return self.block(value)
        name, channels = Class(self.network).write(value.channels, 0)
        call = self.draw.choice(["{}({})"] * 3 + ["checkpoint({}, {}, use_reentrant=False)"])
        return self.assign(call.format(self.member(f"{name}()"), value.name), channels)
