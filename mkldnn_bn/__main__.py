"""The command line: `python -m mkldnn_bn info` and `python -m mkldnn_bn bench`."""

from __future__ import annotations

import argparse

from . import _info
from .bench import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mkldnn_bn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, CPU, instruction set, threads and OpenMP")
    bench = commands.add_parser("bench", help="time our layer beside stock PyTorch's")
    command.add_arguments(bench)
    arguments = parser.parse_args()
    if arguments.command == "info":
        print(_info.report())
    else:
        command.run(bench, arguments)


if __name__ == "__main__":
    main()
