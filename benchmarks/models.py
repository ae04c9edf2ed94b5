"""Whole training steps of torchvision's models: time and peak memory. Needs torchvision."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision

import mkldnn_bn
from mkldnn_bn import _info
from mkldnn_bn._table import format_table
from mkldnn_bn.bench.cases import FORMATS
from mkldnn_bn.bench.harness import environment
from mkldnn_bn.bench.timing import interleave, progress

MODELS = ("mobilenet_v2", "resnet50", "efficientnet_b0", "densenet121")
BATCH = 32


def training_step(name: str, layout: str, contender: str) -> Callable[[], float]:
    torch.manual_seed(0)
    model = torchvision.models.get_model(name).to(memory_format=FORMATS[layout])
    images = torch.randn(BATCH, 3, 224, 224).contiguous(memory_format=FORMATS[layout])
    labels = torch.randint(1000, (BATCH,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if contender == "ours":
        mkldnn_bn.convert(model)
    elif contender == "compile":
        model.compile()

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peak_megabytes(name: str, layout: str, contender: str) -> float:
    """The peak resident memory of a process that does nothing but take a few steps."""
    command = [sys.executable, __file__, "--peak-of", name, layout, contender]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def measure(name: str, layout: str, arguments: argparse.Namespace) -> list[str]:
    peaks = [peak_megabytes(name, layout, contender) for contender in ("stock", "ours")]
    steps, losses = {}, {}
    for contender in ["stock", "ours"] + ["compile"] * (not arguments.no_compile):
        steps[contender] = training_step(name, layout, contender)
        losses[contender] = steps[contender]()
    if abs(losses["ours"] - losses["stock"]) > 1e-3 * losses["stock"]:
        raise SystemExit(f"{name}: the first losses differ: {losses}")
    times = {k: v.seconds for k, v in interleave(steps, 0, arguments.rounds, calls=1).items()}
    mkldnn_bn.empty_cache()
    torch.compiler.reset()
    return [
        name,
        layout,
        f"{times['stock']:.2f}",
        f"{times['ours']:.2f}",
        f"{times['stock'] / times['ours']:.2f}x",
        f"{times['stock'] / times['compile']:.2f}x" if "compile" in times else "-",
        f"{peaks[0]:.0f}",
        f"{peaks[1] / peaks[0]:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--layouts", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="saves minutes per model")
    parser.add_argument("--peak-of", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        step = training_step(*arguments.peak_of)
        for _ in range(2):  # the optimiser has its state from the second on
            step()
        # Not getrusage, whose figure starts from the parent's.
        status = Path("/proc/self/status").read_text()
        print(int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        return

    times = ["stock s", "ours s", "speed-up", "compiled stock's speed-up"]
    rows = [["model", "layout", *times, "stock peak MiB", "our peak"]]
    cases = [(name, layout) for name in arguments.models for layout in arguments.layouts]
    for name, layout in progress(cases):
        rows.append(measure(name, layout, arguments))
        print(*rows[-1], file=sys.stderr)
    print(_info.describe(environment()), format_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
