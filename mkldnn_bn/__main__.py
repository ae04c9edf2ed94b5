"""The command line: `python -m mkldnn_bn`, with the commands `info`, `bench` and `run`."""

import sys

from ._cli import run


def main() -> None:
    if sys.argv[1:2] == ["run"]:  # before any import that the program should make for itself
        return run.run(sys.argv[2:])

    import argparse

    from ._cli import bench, info

    parser = argparse.ArgumentParser(prog="python -m mkldnn_bn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, CPU, instruction set, threads and OpenMP")
    timer = commands.add_parser(
        "bench", help="time our layer, or a whole model, beside stock PyTorch"
    )
    bench.add_arguments(timer)
    commands.add_parser("run", help=run.SUMMARY)
    arguments = parser.parse_args()
    if arguments.command == "info":
        print(info.report())
    else:
        bench.run(timer, arguments)


if __name__ == "__main__":
    main()
