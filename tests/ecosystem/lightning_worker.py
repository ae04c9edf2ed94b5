"""Trains with Lightning in two processes, resumes, and compares with stock in one."""

import os
import sys

import lightning
import torch
from helpers import assert_close, randomised
from models import small_net
from torch.utils.data import DataLoader

import mkldnn_bn

torch.manual_seed(0)
IMAGES = torch.randn(16, 3, 8, 8, dtype=torch.float64)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = randomised(small_net())

    def training_step(self, batch, index):
        return self.net(batch).sin().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(epochs, checkpoint, resume):
    task = mkldnn_bn.convert(Task(), sync=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "precision": "64-true"}
    trainer = lightning.Trainer(
        max_epochs=epochs, use_distributed_sampler=False, **options, **quiet
    )
    mine = IMAGES[int(os.environ["RANK"]) :: 2]
    trainer.fit(task, DataLoader(mine, batch_size=4), ckpt_path=checkpoint if resume else None)
    trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    with mkldnn_bn.enable():
        fit(1, sys.argv[1], resume=False)
        fit(2, sys.argv[1], resume=True)
    stock = Task()
    optimizer = stock.configure_optimizers()
    for batch in IMAGES.split(8) * 2:
        optimizer.zero_grad()
        stock.training_step(batch, 0).backward()
        optimizer.step()
    states = (torch.load(sys.argv[1])["state_dict"], stock.state_dict())
    assert list(states[0]) == list(states[1])
    assert_close(*(torch.cat([t.flatten() for t in state.values()]) for state in states), "model")
    os.write(1, b"agrees\n")
