"""Measures how long the official clients stop when the master goes, and prints a table.

It takes about 9 minutes. The clients read their route every 30 seconds from their start, so how
long they stop depends on their age at the fault. Each fault is done at several ages.
"""

import argparse
import contextlib
import itertools
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from apogee_set import ApogeeSet, Node
from harness import builds
from harness.actors import QUEUES, Actor
from harness.client import Client
from harness.cluster import Cluster
from harness.direct import Direct
from harness.history import History
from harness.messages import Message, unique
from harness.waiting import PATIENTLY, eventually, now
from harness.workload import HASTY_SECONDS

SENT, FED = "sent", "fed"
# Past the clients' first refresh of the route and their heartbeat, either of which may stop them.
WATCH_UNTIL_AGE = 36
QUICK_ROUTES = {"pollNameServerInterval": 1_000}
CLIENTS: dict[str, tuple[str, dict[str, int]]] = {
    "Java 5.5.0": ("java5", {}),
    "Java 4.9.8": ("java4", {}),
    "Go 2.1.2": ("go", {}),
    "Java 5.5.0, `pollNameServerInterval=1000`": ("java5", QUICK_ROUTES),
    "Java 4.9.8, `pollNameServerInterval=1000`": ("java4", QUICK_ROUTES),
}


def _terminate(master: Node) -> None:
    master.signal(signal.SIGTERM)
    master.wait()


def _restart(master: Node) -> None:
    master.kill()
    master.start()


FAULTS: dict[str, tuple[str, Callable[[Node], None]]] = {
    "dead": ("`kill -9`, and it stays dead", Node.kill),
    "restart": ("`kill -9`, and a restart at once", _restart),
    "sigterm": ("SIGTERM", _terminate),
}


class Feed(Actor):
    """Finds the new master at once, so that consumers always have something to fetch."""

    pause_seconds = 0.02

    def __init__(self, direct: Direct) -> None:
        super().__init__("feed", History())
        self._direct = direct
        self.acknowledged_at: dict[str, int] = {}

    def _turn(self) -> None:
        number = next(self._numbers)
        self._direct.send(str(number), number % QUEUES)
        self.acknowledged_at[str(number)] = now()

    def _finish(self) -> None:
        self._direct.close()


class Probe(Actor):
    """A producer that sends one message after another, and a push consumer of the feed."""

    pause_seconds = 0.02

    def __init__(self, client: Client, settings: dict[str, int]) -> None:
        super().__init__(client.name, History())
        self._producer = client.producer(unique("group"), defaults=True, settings=settings)
        self._consumer = client.subscribe(FED, unique("group"), defaults=True, settings=settings)
        self._acknowledged_at: list[int] = []
        self.received_at: dict[str, int] = {}

    def _turn(self) -> None:
        for delivery in self._consumer.take():
            self.received_at.setdefault(delivery.message.body, delivery.received_at)
        self._producer.send(SENT, Message("probe"))
        self._acknowledged_at.append(now())

    def sends_stopped(self, since: int) -> float:
        """The longest time between two acknowledgements, in seconds."""
        pairs = itertools.pairwise(self._acknowledged_at)
        return max(later - earlier for earlier, later in pairs if later > since) / 1e3

    def consumption_stopped(self, since: int, fed: dict[str, int]) -> float:
        """The longest that an acknowledged message waited, in seconds."""
        waits = (self.received_at[body] - max(at, since) for body, at in fed.items())
        return max(waits) / 1e3


def _round(fault: Callable[[Node], None], age: float, directory: Path) -> dict[str, list[str]]:
    """For each client: how long sends stopped, how many failed, and how long consumption did."""
    with (
        ApogeeSet(builds.apogee(), directory) as brokers,
        Cluster(brokers.nameserver, brokers.master().address, directory) as cluster,
        contextlib.ExitStack() as running,
    ):
        for topic in (SENT, FED):
            with contextlib.closing(Direct(brokers, topic, PATIENTLY)) as direct:
                direct.create_topic(QUEUES)
        clients = {label: cluster.start(name) for label, (name, _) in CLIENTS.items()}
        for client in clients.values():
            client.call("queue_count", topic=FED)  # Waits for the process to be up.
        feed = running.enter_context(Feed(Direct(brokers, FED, HASTY_SECONDS)))
        born = time.monotonic()
        probes = {
            label: running.enter_context(Probe(client, CLIENTS[label][1]))
            for label, client in clients.items()
        }

        def catch_up() -> dict[str, int]:
            fed, sends = feed.acknowledged_at.copy(), {p: p.successes for p in probes.values()}

            def caught_up() -> None:
                for actor in (feed, *sends):
                    actor.check()
                lagging = (p for p in sends if fed.keys() - p.received_at.copy().keys())
                silent = (p for p in sends if p.successes == sends[p])
                behind = [probe.name for probe in (*lagging, *silent)]
                assert not behind, f"These have not resumed: {behind}"

            eventually(caught_up, PATIENTLY)
            return fed

        catch_up()
        time.sleep(max(0, born + age - time.monotonic()))
        began, failures = now(), {probe: probe.failures for probe in probes.values()}
        fault(brokers.master())
        time.sleep(max(3, born + WATCH_UNTIL_AGE - time.monotonic()))
        fed = catch_up()
        running.close()
        return {
            label: [
                f"{probe.sends_stopped(began):.2f}",
                str(probe.failures - failures[probe]),
                f"{probe.consumption_stopped(began, fed):.2f}",
            ]
            for label, probe in probes.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser("tests/interop/outages", description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=[*FAULTS])
    parser.add_argument("--ages", nargs="+", type=float, default=[5, 15, 25], metavar="SECONDS")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    rows: dict[tuple[str, str], list[list[str]]] = defaultdict(list)
    for name, age in itertools.product(arguments.faults, arguments.ages):
        title, fault = FAULTS[name]
        with tempfile.TemporaryDirectory() as directory:
            for label, figures in _round(fault, age, Path(directory)).items():
                print(f"{name} at {age:g} s, {label}:", *figures, file=sys.stderr)
                rows[title, label].append(figures)

    print("| The master gets | Client | Sends stop, s | Sends that fail | Consumption stops, s |")
    print("|---|---|---|---|---|")
    for names, rounds in rows.items():
        cells = (" / ".join(figure) for figure in zip(*rounds, strict=True))
        print(f"| {' | '.join([*names, *cells])} |")
    ages = " / ".join(f"{age:g}" for age in arguments.ages)
    print(f"\nThe figures of a cell are for a fault {ages} s after the clients began to start.")


if __name__ == "__main__":
    main()
