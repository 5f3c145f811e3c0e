"""A server and the clients around it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.client import Client, Consumer
from harness.messages import Delivery, unique
from harness.waiting import PROMPTLY, becomes, eventually


class Cluster(contextlib.ExitStack):
    """Starts clients of one nameserver on demand, and kills them when its `with` block ends."""

    def __init__(self, nameserver: str, broker: str, directory: Path) -> None:
        super().__init__()
        self.nameserver = nameserver
        self.broker = broker
        self._directory = directory
        self._numbers = itertools.count()
        self._shared: dict[str, Client] = {}

    def start(self, name: str, *jvm_flags: str) -> Client:
        """A new process."""
        directory = self._directory / f"{name}-{next(self._numbers)}"
        return self.enter_context(Client(name, self.nameserver, directory, jvm_flags))

    def client(self, name: str) -> Client:
        """The process that tests share, since a JVM takes seconds to start."""
        if name not in self._shared:
            self._shared[name] = self.start("java5" if name == "witness" else name)
        return self._shared[name]

    @contextlib.contextmanager
    def members(self, name: str) -> Iterator[Callable[..., Consumer]]:
        """A client's `subscribe` for several members of one group, which all end with the block."""
        if name == "python":
            # It can abort if it is shut down while it rebalances, so these are killed.
            with self.start(name) as client:
                yield client.subscribe
        else:
            with contextlib.ExitStack() as running:
                subscribe = self.client(name).subscribe
                yield lambda *where, **how: running.enter_context(subscribe(*where, **how))

    @property
    def witness(self) -> Client:
        """A Java 5 client of its own, which prepares tests and checks what other clients did."""
        return self.client("witness")

    def topic(self, queues: int = 1, name: str | None = None, **config: object) -> str:
        """A new topic."""
        topic = name or unique("topic")
        self.witness.call("put_topic", address=self.broker, topic=topic, queues=queues, **config)
        self.expect_route(topic, queues)
        return topic

    def expect_route(self, topic: str, queues: int) -> None:
        becomes(lambda: self.witness.call("queue_count", topic=topic), queues)

    def stored(self, topic: str, count: int, seconds: float = PROMPTLY) -> list[Delivery]:
        """Waits until a topic of one queue holds this many messages, and returns them."""

        def read() -> list[Delivery]:
            deliveries = self.witness.pull(topic).deliveries
            assert len(deliveries) == count
            return deliveries

        return eventually(read, seconds)

    def lock(self, topic: str, group: str, holder: str, queue: int = 0) -> bool:
        """Asks for a queue's lock under that client id, and tells whether it was granted."""
        where = {"address": self.broker, "topic": topic, "queue": queue}
        return bool(self.witness.call("lock", **where, group=group, holder=holder))
