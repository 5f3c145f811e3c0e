"""Starts the servers on loopback."""

import contextlib
import os
from pathlib import Path
from typing import Protocol, Self

from harness import builds
from harness.process import Process
from rocketmq import RocketMQ

ANY_PORT = "127.0.0.1:0"


class Server(Protocol):
    """A nameserver and `broker-a`, each at its `host:port`."""

    nameserver: str
    broker: str

    def restart(self) -> None:
        """Stops the broker cleanly, and starts it again on the same data and ports."""


def apogee(command: str, directory: Path, *arguments: str) -> Process:
    """Runs `serve`, `nameserver` or `broker`, whose one answer is where it listens."""
    settings = ("APOGEE_", "NAMESRV_ADDR")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(settings)}
    options = ["--data-dir", str(directory / "data"), "--json", *arguments]
    return Process([builds.apogee(), command, *options], directory, environment)


class Apogee:
    """`apogee serve`, for the length of a `with` block."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._running = contextlib.ExitStack()
        self.nameserver = self.broker = ANY_PORT

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._running:
            self._stop()

    def restart(self) -> None:
        self._stop()
        self._start()

    def _start(self) -> None:
        listen = ["--listen", self.broker, "--nameserver-listen", self.nameserver]
        self._process = self._running.enter_context(apogee("serve", self._directory, *listen))
        addresses = self._process.read()
        (self.nameserver,), (self.broker,) = addresses["nameserver"], addresses["broker"]

    def _stop(self) -> None:
        status = self._process.terminate()
        assert status == 0, f"apogee exited with {status}: see {self._directory}"


def apache(directory: Path) -> RocketMQ:
    """Apache RocketMQ, sized for tests."""
    settings = {"mappedFileSizeCommitLog": 64 << 20, "waitTimeMillsInSendQueue": 10_000}
    return RocketMQ(directory, heap="512m", settings=settings)
