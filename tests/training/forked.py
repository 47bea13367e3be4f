"""Runs the CLI in real processes that start quickly: a fork server has imported torch already."""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

from charrnn import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["charrnn.training.job", "charrnn.cli.training_view"])
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class ForkedCli:
    """`setup`, a module-level function, runs in the child before the command."""

    def __init__(self, *arguments, env=None, setup=None):
        self._directory = tempfile.TemporaryDirectory()
        self.stdout, self.stderr = (Path(self._directory.name, name) for name in ("1", "2"))
        self.stdout.touch()
        self.stderr.touch()
        environment = dict(os.environ) | (env or {})
        self.process = _CONTEXT.Process(
            target=_run_child,
            args=([*map(str, arguments)], environment, setup, self.stdout, self.stderr),
            daemon=True,
        )
        self.process.start()

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        """Returns the exit status, stdout and stderr."""
        self.process.join()
        with self._directory:
            return self.process.exitcode, self.stdout.read_text(), self.stderr.read_text()


def _run_child(arguments, environment, setup, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    if setup:
        setup()
    sys.argv = ["charrnn", *arguments]
    cli.main()


def start_two_ranks(*arguments, setup=None):
    """Starts the command twice, with the environment that torchrun sets."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    return [
        ForkedCli(*arguments, env=env | {"RANK": rank, "LOCAL_RANK": rank}, setup=setup)
        for rank in ("0", "1")
    ]


def run_two_ranks(*arguments, setup=None):
    """Returns the stdout and the stderr of both ranks together."""
    ranks = start_two_ranks(*arguments, setup=setup)
    statuses, outputs, errors = zip(*(rank.wait() for rank in ranks), strict=True)
    assert statuses == (0, 0), errors
    return "".join(outputs), "".join(errors)
