"""Trains a small network on made-up data, with statistics shared between processes.

torchrun --nproc-per-node=2 examples/distributed.py
"""

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import mkldnn_bn


def main() -> None:
    distributed.init_process_group("gloo")
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    parallel = DistributedDataParallel(mkldnn_bn.convert(model, sync=True))
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05, momentum=0.9)

    torch.manual_seed(distributed.get_rank())
    for step in range(101):
        # The label is the brightest channel. Two images are too few for statistics of their own.
        labels = torch.randint(3, (2,))
        images = torch.randn(2, 3, 16, 16) + nn.functional.one_hot(labels, 3)[:, :, None, None]
        loss = nn.functional.cross_entropy(parallel(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 and distributed.get_rank() == 0:
            print(f"step {step:3} loss {loss.item():.3f}")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
