"""Runs Apache RocketMQ on loopback, to compare Apogee with.

Needs Java 17 and Maven. The broker's replication port, one above its own, listens on every
interface, because RocketMQ has no setting to bind it. So do the proxy's two.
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
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

from classic import ROUTE, call, text

VERSION = "5.5.0"
SERVER = [f"org.apache.rocketmq:rocketmq-{part}:{VERSION}" for part in ("broker", "namesrv")]
WITH_PROXY = [*SERVER, f"org.apache.rocketmq:rocketmq-proxy:{VERSION}"]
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


class Jvm:
    """A nameserver or a broker. `directory` has its settings, its data and what it prints."""

    def __init__(
        self, name: str, directory: Path, arguments: list[str], settings: Mapping[str, object]
    ) -> None:
        self.address = f"{LOOPBACK}:{settings['listenPort']}"
        self._name, self._directory, self._arguments = name, directory.resolve(), arguments
        self._settings = {"bindAddress": LOOPBACK, **settings}
        self._output = self._directory / f"{name}.out"
        self._process: subprocess.Popen[bytes] | None = None
        self._jars, self._config_flag, self._ready = SERVER, "-c", b"boot success"

    @classmethod
    def nameserver(cls, directory: Path, port: int, settings: Mapping[str, object]) -> Self:
        arguments = [f"-Drocketmq.namesrv.addr={LOOPBACK}:{port}", "-Xmx512m"]
        arguments += ["org.apache.rocketmq.namesrv.NamesrvStartup"]
        return cls("nameserver", directory, arguments, {"listenPort": port, **settings})

    @classmethod
    def broker(
        cls, directory: Path, port: int, nameserver: str, heap: str, settings: Mapping[str, object]
    ) -> Self:
        arguments = [f"-Drocketmq.namesrv.addr={nameserver}", f"-Xms{heap}", f"-Xmx{heap}"]
        arguments += ["-XX:MaxDirectMemorySize=15g", "-XX:+AlwaysPreTouch"]
        arguments += ["org.apache.rocketmq.broker.BrokerStartup"]
        ours = {
            "brokerClusterName": CLUSTER,
            "brokerName": "broker-a",
            "listenPort": port,
            "storePathRootDir": directory.resolve() / "store",
            # Left unset, the broker advertises an outside address and searches the internet for
            # a nameserver.
            "namesrvAddr": nameserver,
            "brokerIP1": LOOPBACK,
            "brokerIP2": LOOPBACK,
            # A shared disk is often fuller than the defaults allow.
            "diskMaxUsedSpaceRatio": 95,
            "diskSpaceCleanForciblyRatio": 97,
            "diskSpaceWarningLevelRatio": 98,
        }
        return cls("broker", directory, arguments, {**ours, **settings})

    def add_proxy(self, grpc_port: int, remoting_port: int) -> None:
        """Has a broker start inside the proxy, in one JVM, which is the cheaper way to run both."""
        settings = {
            "rocketMQClusterName": self._settings["brokerClusterName"],
            "namesrvAddr": self._settings["namesrvAddr"],
            "localServeAddr": LOOPBACK,
            "grpcServerPort": grpc_port,
            "remotingListenPort": remoting_port,
        }
        (self._directory / "conf").mkdir(parents=True, exist_ok=True)
        (self._directory / "conf/rmq-proxy.json").write_text(json.dumps(settings))
        self._arguments[-1:] = ["org.apache.rocketmq.proxy.ProxyStartup", "-pm", "local"]
        self._jars, self._config_flag, self._ready = WITH_PROXY, "-bc", b"startup successfully"

    @property
    def process(self) -> subprocess.Popen[bytes]:
        assert self._process, f"the {self._name} was never started"
        return self._process

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def launch(self) -> None:
        (self._directory / "conf").mkdir(parents=True, exist_ok=True)
        config = self._directory / f"{self._name}.conf"
        config.write_text("".join(f"{key}={text(each)}\n" for key, each in self._settings.items()))
        command = [
            "java",
            *JVM_FLAGS,
            f"-Duser.home={self._directory}",
            f"-Drocketmq.home.dir={self._directory}",
            *("-cp", classpath(self._jars)),
            *self._arguments,
            *(self._config_flag, str(config)),
        ]
        with self._output.open("wb") as file:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=self._directory
            )

    def wait_until_ready(self) -> None:
        # A nameserver's controller starts after it, and says so too.
        parts = 2 if self._settings.get("enableControllerInNamesrv") else 1
        self.wait_until(lambda: self._output.read_bytes().count(self._ready) >= parts)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = self._output.read_text(errors="replace")[-4000:]
                raise RuntimeError(f"RocketMQ's {self._name} did not start. It said:\n{output}")
            time.sleep(0.05)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


class RocketMQ:
    """A nameserver and `broker-a` of `DefaultCluster`, for the length of a `with` block.

    `settings` go into `broker.conf`. `directory` keeps the data, so a second start recovers it.
    """

    nameserver: str
    """The nameserver's `host:port`."""
    broker: str
    """The broker's `host:port`."""
    grpc: str
    """The proxy's `host:port`, if there is one."""

    def __init__(
        self,
        directory: Path | str,
        heap: str = "1g",
        settings: Mapping[str, object] | None = None,
        with_proxy: bool = False,
    ) -> None:
        # A broker also takes the port two below its own (VIP) and the one above (replication).
        _, nameserver_port, broker_port, _, *proxy_ports = free_ports(6)
        settings = settings or {}
        self._cluster = settings.get("brokerClusterName", CLUSTER)
        self._nameserver = Jvm.nameserver(Path(directory), nameserver_port, {})
        self.nameserver = self._nameserver.address
        self._broker = Jvm.broker(Path(directory), broker_port, self.nameserver, heap, settings)
        self.broker = self._broker.address
        if with_proxy:
            self._broker.add_proxy(*proxy_ports)
            self.grpc = f"{LOOPBACK}:{proxy_ports[0]}"

    @property
    def pids(self) -> list[int]:
        """The broker's process id."""
        return [self._broker.pid]

    def __enter__(self) -> Self:
        try:
            self._nameserver.start()
            self._start_broker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._nameserver.kill()
        self._broker.kill()

    def restart(self, stop: signal.Signals = signal.SIGTERM) -> None:
        """Stops the broker with a signal, and starts it again on the same data and ports."""
        self._broker.process.send_signal(stop)
        self.wait()
        self._start_broker()

    def wait(self) -> int:
        """Blocks until the broker exits, and returns its status."""
        return self._broker.process.wait()

    def _start_broker(self) -> None:
        self._broker.start()
        self._broker.wait_until(self._is_routed)

    def _is_routed(self) -> bool:
        """Asks the nameserver for the route of the topic that is named after the cluster."""
        return self.broker.encode() in call(self.nameserver, ROUTE, {"topic": self._cluster}).body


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
