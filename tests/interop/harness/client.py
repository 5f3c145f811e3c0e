"""One official client in a process of its own, driven by the programs in `clients/`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness import builds
from harness.messages import PROPERTIES, Delivery, Message, contents
from harness.process import Process
from harness.waiting import PROMPTLY, becomes

JAVA = ["java5", "java4"]
JVM = [*JAVA, "spring"]
ALL = [*JVM, "go", "python"]
# Each client with each style of group consumer that it has.
CONSUMERS = [(name, "push") for name in ALL] + [(name, "lite") for name in [*JVM, "go"]]


class ClientError(AssertionError):
    """The client reported a failure. `code` is the server's, if the client tells it."""

    def __init__(self, description: str, code: int | None) -> None:
        super().__init__(description)
        self.code = code


class Client(Process):
    def __init__(
        self, name: str, nameserver: str, directory: Path, jvm_flags: Sequence[str] = ()
    ) -> None:
        command: list[str | Path]
        if name == "go":
            command = [builds.go_driver()]
        elif name == "python":
            command = [sys.executable, builds.SUITE / "clients/python/driver.py", *PROPERTIES]
        else:
            flags = [*builds.SHORT_LIVED_JVM, f"-Duser.home={directory}", *jvm_flags]
            command = ["java", *flags, "-cp", builds.java_driver(name), "interop.Main"]
        # A client with no nameserver would look for one on the internet.
        super().__init__(command, directory, {**os.environ, "NAMESRV_ADDR": nameserver})
        self.name = name

    def begin(self, operation: str, **arguments: object) -> None:
        self.write({"op": operation, **arguments})

    def finish(self) -> Any:
        answer = self.read()
        if "error" in answer:
            raise ClientError(f"{self.name}: {answer['error']}", answer.get("code"))
        return answer.get("result")

    def call(self, operation: str, **arguments: object) -> Any:
        self.begin(operation, **arguments)
        return self.finish()

    def send(self, topic: str, *messages: Message, how: str = "send", **arguments: object) -> Any:
        """Makes one request. A plain send by Java can name its `queue` and `broker`."""
        return self.call(how, topic=topic, messages=[*map(asdict, messages)], **arguments)

    def spread(self, topic: str, messages: Sequence[Message], queues: int = 1) -> None:
        """Deals the messages out over the queues, in turn."""
        for index, message in enumerate(messages):
            self.send(topic, message, queue=index % queues)

    def begin_pull(self, topic: str, **arguments: object) -> None:
        defaults = {"queue": 0, "offset": 0, "tags": "*", "limit": 32, "wait": False}
        self.begin("pull", topic=topic, **defaults | arguments)

    def finish_pull(self) -> "Pulled":
        result = self.finish()
        deliveries = [*map(Delivery.parse, result["deliveries"])]
        return Pulled(deliveries, result["next"], result.get("bounds"))

    def pull(self, topic: str, **arguments: object) -> "Pulled":
        self.begin_pull(topic, **arguments)
        return self.finish_pull()

    def subscribe(self, topic: str, group: str, style: str = "push", tags: str = "*") -> "Consumer":
        self.call("subscribe", topic=topic, group=group, style=style, tags=tags)
        return Consumer(self, topic, group)


@dataclass(frozen=True)
class Pulled:
    deliveries: list[Delivery]
    next: int
    bounds: list[int] | None

    @property
    def messages(self) -> list[Message]:
        return contents(self.deliveries)


@dataclass
class Consumer:
    """A running member of a group, which leaves it when its `with` block ends."""

    client: Client
    topic: str
    group: str
    running: bool = True

    def __enter__(self) -> "Consumer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.running:
            self.stop()

    def stop(self) -> None:
        self.running = False
        self.client.call("unsubscribe", group=self.group)

    def received(self) -> list[Delivery]:
        return [*map(Delivery.parse, self.client.call("received", group=self.group))]

    def expect(self, messages: Sequence[Message], seconds: float = PROMPTLY) -> None:
        """Waits until these are all that it has received, in any order."""
        becomes(lambda: sorted(contents(self.received())), sorted(messages), seconds)
