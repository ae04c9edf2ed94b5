"""The command line: `python -m mkldnn_bn info` and `python -m mkldnn_bn bench`."""

from __future__ import annotations

import argparse

from ._cli import bench, info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mkldnn_bn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, CPU, instruction set, threads and OpenMP")
    timer = commands.add_parser("bench", help="time our layer beside stock PyTorch's")
    bench.add_arguments(timer)
    arguments = parser.parse_args()
    if arguments.command == "info":
        print(info.report())
    else:
        bench.run(timer, arguments)


if __name__ == "__main__":
    main()
