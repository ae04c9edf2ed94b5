"""Runs Python in another process."""

import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The collector would take a quarter of the time to import torch.
COLLECT_RARELY = "__import__('gc').set_threshold(100_000)\n"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _checked(result, check):
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def _run_script(arguments, variables, cwd, outputs):
    multiprocessing.set_start_method(None, force=True)
    gc.freeze()
    gc.set_threshold(100_000)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(variables)
    sys.argv, sys.path[:0] = arguments, [os.path.dirname(arguments[0])]
    runpy.run_path(arguments[0], run_name="__main__")


def run_forked(script, *args, timeout=300, check=True, cwd=".", **variables):
    """Runs a file, or some source, in a copy of a process that has only imported torch.

    That saves seconds. A test of how a process starts or exits needs `run_python`.
    """
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(script, str):
            source, script = script, Path(folder, "script.py")
            script.write_text(textwrap.dedent(source))
        arguments, outputs = list(map(str, (script, *args))), [Path(folder, n) for n in "12"]
        child = _FORKS.Process(target=_run_script, args=(arguments, variables, cwd, outputs))
        child.start()
        child.join(timeout)
        child.kill()
        child.join()
        texts = (output.read_text() for output in outputs)
        return _checked(subprocess.CompletedProcess(arguments, child.exitcode, *texts), check)


def run_python(code=None, *args, timeout=300, check=True, cwd=None, **variables):
    """Runs a new interpreter, with extra environment variables."""
    code = code and COLLECT_RARELY + textwrap.dedent(code)
    command = [sys.executable, *(["-c", code] if code else []), *map(str, args)]
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    result = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    return _checked(result, check)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_ranks(ranks, script, *args):
    """Forks a script's ranks, on loopback, and returns what they all print."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def run(rank):
        return run_forked(script, *args, RANK=str(rank), WORLD_SIZE=str(ranks), **shared).stdout

    with ThreadPoolExecutor(ranks) as pool:
        return "".join(pool.map(run, range(ranks)))


def torchrun(ranks, *arguments):
    """The same through torch's own launcher."""
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    launcher = "from torch.distributed.run import main; main()"
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    port = f"--master-port={_free_port()}"
    return run_python(launcher, *options, port, *arguments, **variables).stdout
