"""Runs Apache RocketMQ on loopback, to compare Apogee with.

Needs Java 17 and Maven. The broker's replication port, one above its own, listens on every
interface, because RocketMQ has no setting to bind it.
"""

import argparse
import contextlib
import fcntl
import hashlib
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

VERSION = "5.5.0"
SERVER = [f"org.apache.rocketmq:rocketmq-{part}:{VERSION}" for part in ("broker", "namesrv")]
LOOPBACK = "127.0.0.1"
CLUSTER = "DefaultCluster"
START_SECONDS = 300

JVM_FLAGS = [
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
    # The collector settings that RocketMQ ships with.
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=16m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
]


def cache() -> Path:
    """The folder that keeps downloads between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee"


def classpath(coordinates: Iterable[str]) -> str:
    """A class path of these `group:artifact:version` and their dependencies, fetched once."""
    coordinates = list(coordinates)
    folder = cache() / "jars" / hashlib.sha256(" ".join(coordinates).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print("Fetching", *coordinates, file=sys.stderr)
            (folder / "pom.xml").write_text(_pom(coordinates))
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib"]
            subprocess.run(command, cwd=folder, stdout=2, check=True)
            (folder / "complete").touch()
    return f"{folder}/lib/*"


def _pom(coordinates: list[str]) -> str:
    identity = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
    dependencies = "".join(
        f"<dependency>{identity(*coordinate.split(':'))}</dependency>" for coordinate in coordinates
    )
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{identity('apogee', 'jars', 1)}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )


def free_ports(count: int) -> range:
    """Consecutive free ports, below the range from which the kernel picks its own."""
    while True:
        first = random.randrange(20_000, 32_000)
        ports = range(first, first + count)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in ports:
                held.enter_context(socket.create_server((LOOPBACK, port)))
            return ports


def call(address: str, code: int, fields: Mapping[str, object]) -> tuple[dict[str, Any], bytes]:
    """The header and the body of the reply to one request of the classic protocol."""
    host, _, port = address.rpartition(":")
    texts = {key: _text(value) for key, value in fields.items()}
    header = json.dumps({"code": code, "language": "OTHER", "extFields": texts}).encode()
    with socket.create_connection((host, int(port)), START_SECONDS) as link:
        link.sendall(struct.pack(">II", 4 + len(header), len(header)) + header)
        with link.makefile("rb") as response:
            length, header_length = struct.unpack(">II", response.read(8))
            frame = response.read(length - 4)
    return json.loads(frame[:header_length]), frame[header_length:]


class RocketMQ:
    """A nameserver and `broker-a` of `DefaultCluster`, for the length of a `with` block.

    `settings` go into `broker.conf`. `directory` keeps the data, so a second start recovers it.
    """

    nameserver: str
    """The nameserver's `host:port`."""
    broker: str
    """The broker's `host:port`."""

    def __init__(
        self, directory: Path | str, heap: str = "1g", settings: Mapping[str, object] | None = None
    ) -> None:
        self._directory = Path(directory).resolve()
        self._heap = heap
        # A broker also takes the port two below its own (VIP) and the one above (replication).
        _, self._nameserver_port, broker_port, _ = free_ports(4)
        self._settings = {
            "brokerClusterName": CLUSTER,
            "brokerName": "broker-a",
            "listenPort": broker_port,
            "storePathRootDir": self._directory / "store",
            # Left unset, the broker advertises an outside address and searches the internet for
            # a nameserver.
            "namesrvAddr": f"{LOOPBACK}:{self._nameserver_port}",
            "bindAddress": LOOPBACK,
            "brokerIP1": LOOPBACK,
            "brokerIP2": LOOPBACK,
            # A shared disk is often fuller than the defaults allow.
            "diskMaxUsedSpaceRatio": 95,
            "diskSpaceCleanForciblyRatio": 97,
            "diskSpaceWarningLevelRatio": 98,
            **(settings or {}),
        }
        self.nameserver = f"{LOOPBACK}:{self._nameserver_port}"
        self.broker = f"{LOOPBACK}:{self._settings['listenPort']}"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def pid(self) -> int:
        """The broker's process id."""
        return self._processes["broker"].pid

    def __enter__(self) -> Self:
        (self._directory / "conf").mkdir(parents=True, exist_ok=True)
        try:
            self._start(
                "nameserver",
                ["-Xmx256m", "org.apache.rocketmq.namesrv.NamesrvStartup"],
                {"listenPort": self._nameserver_port, "bindAddress": LOOPBACK},
            )
            self._start_broker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()

    def restart(self, stop: signal.Signals = signal.SIGTERM) -> None:
        """Stops the broker with a signal, and starts it again on the same data and ports."""
        self._processes["broker"].send_signal(stop)
        self.wait()
        self._start_broker()

    def wait(self) -> int:
        """Blocks until the broker exits, and returns its status."""
        return self._processes["broker"].wait()

    def _start_broker(self) -> None:
        memory = [f"-Xms{self._heap}", f"-Xmx{self._heap}", "-XX:MaxDirectMemorySize=15g"]
        main = "org.apache.rocketmq.broker.BrokerStartup"
        self._start("broker", [*memory, "-XX:+AlwaysPreTouch", main], self._settings)
        self._wait_until("broker", self._is_routed)

    def _start(self, name: str, arguments: list[str], settings: Mapping[str, object]) -> None:
        config = self._directory / f"{name}.conf"
        config.write_text("".join(f"{key}={_text(value)}\n" for key, value in settings.items()))
        command = [
            "java",
            *JVM_FLAGS,
            f"-Duser.home={self._directory}",
            f"-Drocketmq.home.dir={self._directory}",
            f"-Drocketmq.namesrv.addr={self.nameserver}",
            *("-cp", classpath(SERVER)),
            *arguments,
            *("-c", str(config)),
        ]
        output = self._directory / f"{name}.out"
        with output.open("wb") as file:
            self._processes[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=self._directory
            )
        self._wait_until(name, lambda: b"boot success" in output.read_bytes())

    def _wait_until(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if self._processes[name].poll() is not None or time.monotonic() > deadline:
                output = (self._directory / f"{name}.out").read_text(errors="replace")
                raise RuntimeError(f"RocketMQ's {name} did not start. It said:\n{output[-4000:]}")
            time.sleep(0.05)

    def _is_routed(self) -> bool:
        """Asks the nameserver for the route of the topic that is named after the cluster."""
        _, route = call(self.nameserver, 105, {"topic": self._settings["brokerClusterName"]})
        return self.broker.encode() in route


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the data and the logs")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for broker.conf")
    parser.add_argument("--heap", default="1g", help="the broker's heap (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    for setting in arguments.settings:
        if "=" not in setting:
            parser.error(f"write `{setting}` as key=value")
    settings = dict(setting.split("=", 1) for setting in arguments.settings)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        RocketMQ(arguments.directory, arguments.heap, settings) as server,
    ):
        print(f"nameserver {server.nameserver}\nbroker {server.broker}", flush=True)
        sys.exit(f"The broker exited with status {server.wait()}.")


if __name__ == "__main__":
    main()
