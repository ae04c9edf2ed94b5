"""The command line: `python -m mkldnn_bn`, with the commands `info`, `bench` and `run`."""

from __future__ import annotations

import argparse
import sys

from ._cli import bench, info, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mkldnn_bn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, CPU, instruction set, threads and OpenMP")
    timer = commands.add_parser(
        "bench", help="time our layer, or a whole model, beside stock PyTorch"
    )
    bench.add_arguments(timer)
    runner = commands.add_parser("run", usage=run.USAGE, help="start a program with enable() on")
    if sys.argv[1:2] == ["run"]:  # argparse must not read the program's own arguments
        return run.run(runner, sys.argv[2:])
    arguments = parser.parse_args()
    if arguments.command == "info":
        print(info.report())
    else:
        bench.run(timer, arguments)


if __name__ == "__main__":
    main()
