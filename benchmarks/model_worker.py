"""One contender of models.py. It takes a training step for each line of its input."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from families import FAMILIES
from torch.utils import _pytree as pytree


def prepared(name: str, traits: set[str]) -> tuple[Any, Any]:
    """The model and its batch. models.py lists the traits."""
    torch.manual_seed(0)
    model: Any = FAMILIES[name].build()
    batch: Any = torch.randn(FAMILIES[name].input)
    if "channels_last" in traits:
        memory_format = torch.channels_last if batch.dim() == 4 else torch.channels_last_3d
        model, batch = (each.to(memory_format=memory_format) for each in (model, batch))
    if traits & {"enable", "convert"}:  # a baseline never loads the package
        import mkldnn_bn

        mkldnn_bn.enable()
        if "convert" in traits:
            mkldnn_bn.convert(model, save_memory="save_memory" in traits)
    for module in model.modules() if "hooks" in traits else ():
        module.register_forward_hook(lambda *_: None)
    if "meta_tensor" in traits:
        from monai.data.meta_tensor import MetaTensor

        batch = MetaTensor(batch)
    if "compiled" in traits:
        # With torch's own random numbers, dropout gives every contender the same first loss.
        model = torch.compile(model, options={"fallback_random": True})
    return model, batch


def main(name: str, contender: str) -> None:
    os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")
    model, batch = prepared(name, traits := set(contender.split("+")))
    autocast = torch.autocast("cpu", enabled=FAMILIES[name].autocast or "autocast" in traits)
    optimizer = torch.optim.SGD(model.parameters(), FAMILIES[name].learning_rate, momentum=0.9)
    for _ in sys.stdin:
        optimizer.zero_grad()
        with autocast:
            outputs = pytree.tree_leaves(model(batch))
        loss: Any = sum((each.float() - 1).square().mean() for each in outputs)
        del outputs
        loss.backward()
        optimizer.step()
        # Not getrusage, whose figure starts from the parent's.
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(json.dumps({"loss": loss.item(), "peak_mib": int(peak) / 1024}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
