"""One contender of models.py. It takes a training step for each line of its input."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from unet import DESIGNS, UNet


def task(name: str) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, a batch of images, and their labels."""
    if design := DESIGNS.get(name):
        labels = torch.randint(2, (design.input[0], *design.input[2:]))
        return UNet(design, classes=2), torch.randn(design.input), labels
    model = torchvision.models.get_model(name)
    return model, torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))


def main(name: str, layout: str, contender: str) -> None:
    if contender.endswith("_nchw"):
        layout, contender = "nchw", contender.removesuffix("_nchw")
    if contender not in (
        "default",
        "tuned",
        "tuned_compiled",
    ):  # a baseline never loads the package
        import mkldnn_bn

        if contender == "arena":  # to show its share of the gain
            mkldnn_bn._native.arena.serve_torch(True, keep_idle=False)
        else:
            mkldnn_bn.enable()
    torch.manual_seed(0)
    model, images, labels = task(name)
    channels_last = torch.channels_last if images.dim() == 4 else torch.channels_last_3d
    memory_format = torch.contiguous_format if layout in ("nchw", "mkldnn") else channels_last
    model, images = model.to(memory_format=memory_format), images.to(memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if contender in ("convert", "unfused", "save_memory"):
        mkldnn_bn.convert(
            model, fuse=contender != "unfused", save_memory=contender == "save_memory"
        )
    if contender == "tuned_compiled":
        # With torch's own random numbers, dropout gives every contender the same first loss.
        model = torch.compile(model, options={"fallback_random": True})

    for _ in sys.stdin:
        optimizer.zero_grad()
        logits = model(images.to_mkldnn()).to_dense() if layout == "mkldnn" else model(images)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        # Not getrusage, whose figure starts from the parent's.
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(json.dumps({"loss": loss.item(), "peak_mib": int(peak) / 1024}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
