"""Runs `verify` over a training step of each model, and fails if it raises an alarm. It needs what
requirements/ecosystem.txt lists."""

import argparse
import os
import sys

import torch
from families import FAMILIES
from model_worker import prepared
from torch.utils import _pytree as pytree

import mkldnn_bn
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench.timing import progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--batch", type=int, help="at most this many samples")
    arguments = parser.parse_args()
    os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")
    rows, alarms = [["model", "route", "calls", "worst error"]], []
    for name in progress(arguments.models):
        is_image = len(FAMILIES[name].input) > 3
        for traits in ({"enable"}, {"convert", *["channels_last"] * is_image}):
            model, batch = prepared(name, traits)
            with mkldnn_bn.verify() as found:
                outputs = pytree.tree_leaves(model(batch[: arguments.batch]))
                torch.stack([(each - 1).square().mean() for each in outputs]).sum().backward()
            worst = max((row.error for row in found), default=0)
            rows.append(
                [FAMILIES[name].title, " + ".join(sorted(traits)), str(len(found)), f"{worst:.0e}"]
            )
            alarms += [f"{name}: {found}"] * (not found.ok)
    print(format_table(rows))
    sys.exit("\n\n".join(alarms) or None)


if __name__ == "__main__":
    main()
