"""Does the same jobs on a server of the usual size and on one of ten times that."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import machine
from apogee_set import environment
from classic import ANSWER_SECONDS, Link, Reply, call
from harness import builds, servers
from harness.access.codes import Ask
from harness.access.scene import encoded, sending
from harness.frozen.files import segments
from harness.soak.table import print_table
from harness.waiting import PATIENTLY, becomes, eventually, now
from harness.web import Api
from servers import Apogee

# Each group reads a topic of its own, and has one member on a connection of its own.
USUAL_GROUPS, QUEUES_PER_TOPIC, FACTOR = 1_000, 10, 10
MOST_GROWTH = 15
# Some jobs take 20 ms at the usual size, and one such figure can be off by half.
ROUNDS = 3
# A figure below this is noise, whatever its ratio.
FLOORS = {"s": 0.25, "s of CPU": 0.1, "% of a core": 1, "MB": 10}
# How many requests are under way at once.
WINDOW = 100
IDLE_SECONDS = 30
AUTO_CREATE_TOPIC = "TBW102"
# By job and unit.
Figures = dict[tuple[str, str], float]
Request = tuple[Ask, Mapping[str, object], bytes]


def run(directory: Path) -> dict[str, list[str]]:
    """Prints the table, and returns what has grown too fast."""
    most = machine.allow_most_open_files()
    needed = USUAL_GROUPS * FACTOR + 1_000
    assert most >= needed, f"This needs {needed} open files, and `ulimit -Hn` is {most}."
    rounds = [
        [_measure(directory / f"{it}-{turn}", it * USUAL_GROUPS) for it in (1, FACTOR)]
        for turn in range(ROUNDS)
    ]
    usual, large = map(_medians, zip(*rounds, strict=True))
    rows = [
        [*key, f"{usual[key]:.3f}", f"{large[key]:.3f}", f"{large[key] / usual[key]:.1f}"]
        for key in usual
    ]
    sizes = [f"{it * USUAL_GROUPS * QUEUES_PER_TOPIC:,} queues" for it in (1, FACTOR)]
    print_table(["Job", "Unit", *sizes, "Ratio"], rows)
    print(f"\nFor every {QUEUES_PER_TOPIC} queues there is a topic, a group and a connection.")
    floors = ", ".join(f"{floor} {unit}" for unit, floor in FLOORS.items())
    print(f"A ratio over {MOST_GROWTH} fails, unless its larger figure is within {floors}.")
    return {"jobs that grow faster than their size": outgrowing(usual, large)}


def outgrowing(usual: Figures, large: Figures) -> list[str]:
    return [
        f"{job}: from {figure:.3f} to {large[job, unit]:.3f} {unit}"
        for (job, unit), figure in usual.items()
        if large[job, unit] > max(MOST_GROWTH * figure, FLOORS[unit])
    ]


def _medians(rounds: Sequence[Figures]) -> Figures:
    return {key: statistics.median(it[key] for it in rounds) for key in rounds[0]}


def _measure(directory: Path, groups: int) -> Figures:
    directory.mkdir()
    with Apogee(builds.apogee(), directory) as server, Site(server, groups) as site:
        site.time("Create the topics", site.create_topics)
        site.time("Create the groups", site.create_groups)
        site.time("Send to every queue", site.send)
        site.time("Commit in every queue", site.commit)
        site.time("Connect and join", site.connect)
        site.time("Heartbeat again", site.heartbeat, tries=3)
        site.time("`topic list`", lambda: site.list("topic"), tries=3)
        site.time("`group list`", lambda: site.list("group"), tries=3)
        site.time("`doctor`", site.doctor, tries=3)
        site.time("Scrape `/metrics`", site.scrape, tries=3)
        site.idle()
        site.weigh("Anonymous memory, connected")
        site.time("Disconnect", site.disconnect)
        site.time("Restart after `kill -9`", site.restart, tries=3)
        site.time("Trim, with a snapshot", site.trim)
        site.time("Restart from the snapshot", site.restart, tries=3)
        site.weigh("Anonymous memory, restarted")
        return site.figures


class Site(contextlib.ExitStack):
    """Each job checks that it was done in full. A group has the name of its topic."""

    def __init__(self, server: Apogee, groups: int) -> None:
        super().__init__()
        self.figures: Figures = {}
        self._server = server
        self._names = [f"size-{number:05}" for number in range(groups)]
        self._queues = [(it, queue) for it in self._names for queue in range(QUEUES_PER_TOPIC)]
        self._broker = self._route(AUTO_CREATE_TOPIC)
        self._members: dict[str, Link] = {}

    def time(self, job: str, do: Callable[[], None], tries: int = 1) -> None:
        """Notes the least. The client's own time could hide the server's, hence its CPU too."""
        taken = []
        for _ in range(tries):
            pid = self._server.pid
            cpu, began = machine.cpu_seconds(pid), time.monotonic()
            do()
            used = machine.cpu_seconds(self._server.pid) - (cpu if pid == self._server.pid else 0)
            taken.append((time.monotonic() - began, used))
        self.figures[job, "s"], self.figures[job, "s of CPU"] = map(min, zip(*taken, strict=True))
        print(f"{len(self._queues):,} queues: {job}, {taken[0][0]:.2f} s", file=sys.stderr)

    def idle(self) -> None:
        self.heartbeat()
        before = machine.cpu_seconds(self._server.pid)
        time.sleep(IDLE_SECONDS)
        used = machine.cpu_seconds(self._server.pid) - before
        self.figures["Idle", "% of a core"] = 100 * used / IDLE_SECONDS
        assert self._metric("apogee_connections") >= len(self._names)

    def weigh(self, when: str) -> None:
        self.figures[when, "MB"] = machine.anonymous_mb(self._server.pid)

    def create_topics(self) -> None:
        queues = {"readQueueNums": QUEUES_PER_TOPIC, "writeQueueNums": QUEUES_PER_TOPIC, "perm": 6}
        self._ask_all([(Ask.UPSERT_TOPIC, {"topic": it, **queues}, b"") for it in self._names])

    def create_groups(self) -> None:
        self._ask_all([(Ask.UPSERT_GROUP, {}, encoded({"groupName": it})) for it in self._names])

    def send(self) -> None:
        """Twice, so that each group is left with a lag to look into."""
        self._ask_all([(Ask.SEND, sending(*each), b"message") for each in self._queues * 2])

    def commit(self) -> None:
        self._ask_all(
            [(Ask.COMMIT_OFFSET, _place(*it) | {"commitOffset": 1}, b"") for it in self._queues]
        )

    def connect(self) -> None:
        self._members = {name: self.enter_context(Link(self._broker)) for name in self._names}
        self.heartbeat()

    def heartbeat(self) -> None:
        for start in range(0, len(self._names), WINDOW):
            names = self._names[start : start + WINDOW]
            for name in names:
                member = {
                    "groupName": name,
                    "subscriptionDataSet": [{"topic": name, "subString": "*"}],
                }
                body = encoded({"clientID": name, "consumerDataSet": [member]})
                self._members[name].ask(Ask.HEARTBEAT, {}, body)
            for name in names:
                _expect_success(self._members[name].answer())

    def disconnect(self) -> None:
        self.close()
        becomes(lambda: self._metric("apogee_connections") < WINDOW, True, PATIENTLY)

    def list(self, what: str) -> None:
        listed = json.dumps(servers.cli(self._server.nameserver, what, "list"))
        assert listed.count('"size-') >= len(self._names)

    def doctor(self) -> None:
        """It may have findings, such as that there is too much to look at."""
        command = [str(builds.apogee()), "doctor", "--json", "-n", self._server.nameserver]
        ran = subprocess.run(
            command, env=environment(), capture_output=True, timeout=ANSWER_SECONDS
        )
        assert json.loads(ran.stdout)["sets"], ran

    def scrape(self) -> None:
        assert self._metric("apogee_lag_messages") == len(self._queues)

    def trim(self) -> None:
        first = segments(self._server.data)[0]
        self._ask_all([(Ask.TRIM, {"before": now(), "apply": True}, b"")])
        becomes(first.exists, False, PATIENTLY)

    def restart(self) -> None:
        self._server.kill()
        self._server.start()
        self._server.wait_until_ready()
        self._route(self._names[-1])
        assert (
            call(self._broker, Ask.READ_OFFSET, _place(*self._queues[-1])).fields["offset"] != "0"
        )

    def _route(self, topic: str) -> str:
        """Waits until the nameserver has one, and returns the broker's address."""

        def find() -> str:
            reply = call(self._server.nameserver, Ask.ROUTE, {"topic": topic})
            found = re.search(rb"127\.0\.0\.1:\d+", reply.body)
            assert found, reply
            return found[0].decode()

        return eventually(find, PATIENTLY)

    def _ask_all(self, requests: Sequence[Request]) -> None:
        with Link(self._broker) as link:
            for start in range(0, len(requests), WINDOW):
                window = requests[start : start + WINDOW]
                for request in window:
                    link.ask(*request)
                for _ in window:
                    _expect_success(link.answer())

    def _metric(self, name: str) -> float:
        metrics = Api(self._server.http).metrics()
        return next(value for key, value in metrics.items() if key.split("{")[0] == name)


def _place(name: str, queue: int) -> dict[str, object]:
    return {"consumerGroup": name, "topic": name, "queueId": queue}


def _expect_success(reply: Reply) -> None:
    assert reply.code == 0, reply
