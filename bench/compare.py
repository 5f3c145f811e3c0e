"""Puts the same load on Apogee and on Apache RocketMQ or Kafka, in turn, and prints the results.

All of it takes about an hour, 16 GB of memory and 45 GB of disk; docs/performance.md has the time
of each group. The row `steady` is 10 minutes of full load on a set of three, and runs only if it is
named. The group `kafka` runs on apogee, apogee-async and kafka, and has a table of its own. So have
`overload` and `signing`, which run on apogee alone. `signing` needs openssl. Run nothing else
meanwhile.
It needs Linux, and for RocketMQ or Kafka, JDK 17 and Maven. APOGEE_BIN names a binary to use in
place of a fresh release build. The exit status is 1 if a row could not be measured.
The rows `timers`, `burst` and `java`, and those of gRPC and of a set, leave out rocketmq-sync.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import apache_kafka
import baseline
import chart
import kafka_rows
import machine
import overload
import rocketmq
import servers
import signing
from kafka_load import KafkaLoad, Tools
from kafka_rows import KAFKA_ROWS, KafkaTrial
from kafka_table import KafkaTable
from load import Load, Round
from machine import GB
from overload import OVERLOAD_ROWS
from overload_table import OverloadTable
from replica_set import REPLICAS
from rows import (
    APOGEE_ONLY,
    BURST_ROUNDS,
    CAPPED_LOG_GB,
    FLAGS,
    GROUPS,
    GRPC_ROWS,
    NOT_WITH_SYNC_FLUSH,
    ROWS,
    SET_ROWS,
    Plan,
    Series,
    Trial,
)
from servers import APOGEE, KAFKA_SERVERS, ROCKETMQ_SYNC, SERVERS
from signing import SIGNING_ROWS
from signing_table import SigningTable
from table import Table

ROOT = Path(__file__).resolve().parent.parent
# Apogee is in both tables, so among the results this marks the servers of Kafka's.
KAFKA_PREFIX = "kafka/"
# The groups that have no peer and a table each: their rows, how to measure one, and the table.
ALONE = {
    "signing": (SIGNING_ROWS, signing.measure, SigningTable),
    "overload": ([*OVERLOAD_ROWS], overload.measure, OverloadTable),
}


def _some_of(
    choices: Collection[str], groups: Mapping[str, list[str]]
) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        named = {each for name in text.split(",") for each in groups.get(name, [name])}
        if unknown := named.difference(choices):
            known = ",".join([*groups, *choices])
            raise argparse.ArgumentTypeError(f"`{min(unknown)}` is not in {known}")
        return [choice for choice in choices if choice in named]

    return parse


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "bench/run", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    alone = {group: rows for group, (rows, _, _) in ALONE.items()}
    lone_rows = [*itertools.chain(*alone.values())]
    rows, groups = [*ROWS, *lone_rows, *KAFKA_ROWS], GROUPS | alone | {"kafka": [*KAFKA_ROWS]}
    names = dict.fromkeys(SERVERS + KAFKA_SERVERS)
    what = f"what to measure: a group, or any of {', '.join(rows)}"
    option("--rows", type=_some_of(rows, groups), default=",".join(groups), help=what)
    option("--join", type=Path, help="an earlier run's results, for the rows not measured now")
    option(
        "--baseline", help="an older binary: compares the two on rows of one broker, and no peer"
    )
    option("--chart", type=Path, help="where to draw the rows that RocketMQ has too, as SVG")
    option("--servers", type=_some_of(names, {}), default=",".join(names), help="what to run")
    option("--rounds", type=int, default=5, help="rounds of each row")
    option("--seconds", type=float, default=3, help="the length of a round of sends")
    option("--warm-seconds", type=float, default=90, help="the cap on warming RocketMQ's sends")
    option("--backlog-gb", type=float, default=1, help="the bodies that a round of pulls reads")
    option("--stored-gb", type=float, nargs=2, default=[2, 20], help="the bodies kept at a restart")
    option("--burst-timers", type=int, default=1_000_000, help="the timers that are due at once")
    option("--burst-seconds", type=float, default=30, help="the cap on waiting for them")
    option("--pending-timers", type=int, default=10_000_000, help="the timers kept at a restart")
    option("--lookup-messages", type=int, default=10_000_000, help="those that a key is among")
    option("--in-flight", type=int, default=1_000_000, help="the messages that a group holds")
    option("--heap", default="8g", help="the heap of RocketMQ's broker")
    option("--set-heap", default="4g", help="the heap of each of RocketMQ's three brokers")
    option("--failovers", type=int, default=7, help="of each kind; RocketMQ has 3 at most")
    option("--steady-seconds", type=float, default=600, help="the length of the row `steady`")
    option("--kafka-records", type=int, default=1_000_000, help="a round of the group `kafka`")
    option("--kafka-partitions", type=int, default=5000, help="in kafka-wide and kafka-restart")
    option("--idle-connections", type=int, default=10_000, help="in the group `overload`")
    option("--deaf-connections", type=int, default=1000, help="those there that never read")
    option("--directory", type=Path, default=ROOT / "target/bench", help="for data and results")
    arguments = parser.parse_args()
    sizes = [arguments.backlog_gb, *arguments.stored_gb]
    sizes += [arguments.burst_timers, arguments.burst_seconds, arguments.pending_timers]
    sizes += [arguments.failovers, arguments.steady_seconds, arguments.lookup_messages]
    sizes += [arguments.in_flight, arguments.kafka_records, arguments.kafka_partitions]
    sizes += [arguments.idle_connections, arguments.deaf_connections]
    if min(arguments.rounds, arguments.seconds, arguments.warm_seconds, *sizes) <= 0:
        parser.error("counts, times and sizes must be more than 0")
    arguments.stored_gb.sort()
    if arguments.baseline:
        if unfit := [row for row in arguments.rows if row not in ROWS or row in SET_ROWS]:
            parser.error(f"--baseline cannot compare `{unfit[0]}`; try --rows single-node")
        arguments.servers = [APOGEE]
    has_apogee = APOGEE in arguments.servers
    arguments.lone_rows = [row for row in arguments.rows if row in lone_rows and has_apogee]
    # From here on, `rows` and `servers` are those of RocketMQ's table.
    arguments.kafka_rows = [row for row in arguments.rows if row in KAFKA_ROWS]
    arguments.kafka_servers = [name for name in KAFKA_SERVERS if name in arguments.servers]
    arguments.rows = [row for row in arguments.rows if row in ROWS]
    wanted = [APOGEE] if APOGEE_ONLY.issuperset(arguments.rows) else SERVERS
    arguments.servers = [name for name in arguments.servers if name in wanted]
    return arguments


def _program(given: str, source: str) -> Path:
    return Path(shutil.which(given) or sys.exit(f"{source}: cannot run {given}")).resolve()


def _binary() -> Path:
    if given := os.environ.get("APOGEE_BIN"):
        return _program(given, "APOGEE_BIN")
    command = ["cargo", "build", "--release", "--locked", "--bin", "apogee"]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/apogee"


def _stored_gb(plan: Plan, rows: list[str], names: list[str]) -> float:
    """Allows for the largest store: Apogee's at 1 GB/s, or RocketMQ's at a tenth of that."""
    row_seconds = plan.rounds * plan.seconds + 1
    stores = [1.5 * plan.backlog_gb + row_seconds]
    # A timer is stored twice, and each copy of a 1 KiB body takes under 1,500 bytes.
    burst = 2 * 1500 * plan.burst_timers / GB if "burst" in rows else 0
    if APOGEE in names:
        stores += [BURST_ROUNDS * burst]
        stores += [2 * row_seconds] if "transactions" in rows else []
        stores += [500 * plan.pending_timers / GB + plan.rounds] if "pending" in rows else []
        stores += [1500 * plan.lookup_messages / GB] if "lookup" in rows else []
        stores += [2 * row_seconds] if "watched" in rows else []
        stores += [2 * row_seconds] if {"queues", "appending", "large"} & {*rows} else []
        stores += [6 * (plan.seconds + 1)] if "cold-reader" in rows else []
        stores += [1.5 * plan.stored_gb[1] + plan.rounds] if "restart" in rows else []
    if names != [APOGEE]:
        stores += [1.5 * plan.backlog_gb + (plan.warm_seconds + 6 * row_seconds) / 10 + burst]
    if SET_ROWS.keys() & rows:
        # Three replicas share the disk, and so each takes a third as much in a second.
        stores += [row_seconds + plan.warm_seconds / 10, plan.failovers, REPLICAS * CAPPED_LOG_GB]
    return max(stores)


def _check_needs(arguments: argparse.Namespace, plan: Plan) -> None:
    """Fetches the jars, and exits if a program or disk space is missing."""
    directory, stores, jars = arguments.directory, [], []
    if arguments.rows and arguments.servers:
        stores += [_stored_gb(plan, arguments.rows, arguments.servers)]
        jars += (
            [rocketmq.SERVER] if arguments.servers != [APOGEE] or "java" in arguments.rows else []
        )
    beside_proxy = {*GRPC_ROWS} - APOGEE_ONLY
    if servers.ROCKETMQ in arguments.servers and beside_proxy & {*arguments.rows}:
        jars += [rocketmq.WITH_PROXY]
    if arguments.kafka_rows and arguments.kafka_servers:
        stores += [kafka_rows.stored_gb(plan)]
        jars += [apache_kafka.JARS]
    if arguments.lone_rows:
        stores += [2 * (plan.rounds * plan.seconds + 1)]
    if not stores:
        sys.exit("None of those rows runs on any of those servers.")
    if jars and not (shutil.which("java") and shutil.which("mvn")):
        sys.exit(
            "RocketMQ and Kafka's tools need Java and Maven. Install them, or pass "
            "--servers apogee, and --rows without the group `kafka`."
        )
    for coordinates in jars:
        rocketmq.classpath(coordinates)
    needed, free = max(stores) + 5, shutil.disk_usage(directory).free / GB
    if free < needed:
        sys.exit(f"This needs {needed:.0f} GB in {directory}, which has {free:.0f} GB free.")


@contextlib.contextmanager
def _step(name: str, errors: list[str]) -> Iterator[None]:
    """Notes a failure and goes on, so that one bad row does not cost the others."""
    print(f"{time.strftime('%T')} {name}", file=sys.stderr)
    try:
        yield
    except Exception as error:
        errors.append(f"{name}: {type(error).__name__}: {error}")
        print(errors[-1], file=sys.stderr)


def _starts(name: str, rows: list[str]) -> list[list[str]]:
    """The rows for each start of a server: Apogee fills disks fast, and a JVM warms slowly."""
    if name == APOGEE:
        return [[row] for row in rows]
    left_out = APOGEE_ONLY | (NOT_WITH_SYNC_FLUSH if name == ROCKETMQ_SYNC else set())
    left_out |= {*SET_ROWS, *GRPC_ROWS} if name == ROCKETMQ_SYNC else set()
    wanted = (row for row in rows if row not in left_out)
    # A change of master can leave RocketMQ's set with none, so each such row has a set of its own.
    # Only the gRPC rows have the proxy.
    starts = itertools.groupby(wanted, lambda row: row if row in SET_ROWS else row in GRPC_ROWS)
    return [[*shared] for _, shared in starts]


def _earlier(path: Path, plan: Plan, description: str) -> dict[str, Series]:
    """The rounds of another run. A table has one plan and one machine, so those must match."""
    try:
        raw = json.loads(path.read_text())
        then, results = raw["plan"] | {"machine": raw["machine"]}, raw["results"]
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"--join: {path} is not the results of a run: {error!r}")
    for failure in raw.get("errors", []):
        print(f"--join: that run is incomplete: {failure}", file=sys.stderr)
    now = dataclasses.asdict(plan) | {"machine": description}
    # The table takes these two from the rounds.
    for key in then.keys() - {"failovers", "steady_seconds"}:
        if then[key] != now.get(key):
            sys.exit(f"--join: that run had {key} {then[key]}, and this one has {now.get(key)}.")
    return {
        server: {name: [Round(**each) for each in rounds] for name, rounds in series.items()}
        for server, series in results.items()
    }


@dataclasses.dataclass
class Run:
    """Starts each server in turn, and adds to `results` and `errors`."""

    arguments: argparse.Namespace
    plan: Plan
    binary: Path
    data: Path
    results: dict[str, Series]
    errors: list[str]

    def beside_rocketmq(self) -> None:
        for name in self.arguments.servers:
            for rows in _starts(name, self.arguments.rows):
                with _step(name, self.errors), self._fresh(name, rows[0]) as server:
                    series = self.results.setdefault(name, {})
                    trial = Trial(Load(self.binary, server), self.plan, series)
                    if rows[0] not in (*SET_ROWS, *GRPC_ROWS):
                        trial.idle()
                        if name != APOGEE:
                            trial.warm_sends()
                    for row in rows:
                        with _step(f"{name}, {row}", self.errors):
                            ROWS[row](trial)

    def _fresh(self, name: str, row: str) -> contextlib.AbstractContextManager[servers.Server]:
        if settings := SET_ROWS.get(row):
            return servers.fresh_set(name, self.data, self.binary, self.plan.set_heap, settings)
        if name == APOGEE:
            return servers.fresh_apogee(self.data / name, self.binary, FLAGS.get(row, ()))
        return servers.fresh_rocketmq(name, self.data, self.arguments.heap, row in GRPC_ROWS)

    def beside_baseline(self, old: Path) -> None:
        binaries = {"new": self.binary, "old": old}
        for row in self.arguments.rows:
            with _step(f"new and old, {row}", self.errors):
                baseline.measure(row, binaries, self.data, self.plan, self.results)

    def alone(self) -> None:
        for group, (rows, measure, _) in ALONE.items():
            for row in (row for row in rows if row in self.arguments.lone_rows):
                with _step(f"{group}, {row}", self.errors):
                    series = self.results.setdefault(group, {})
                    measure(row, self.binary, self.data, self.plan, series)

    def beside_kafka(self) -> None:
        starts = kafka_rows.starts(self.arguments.kafka_rows)
        with Tools(self.data) as tools:
            for name, rows in itertools.product(self.arguments.kafka_servers, starts):
                fresh = servers.fresh_for_kafka(name, self.data, self.binary)
                with _step(name, self.errors), fresh as server:
                    series = self.results.setdefault(KAFKA_PREFIX + name, {})
                    trial = KafkaTrial(KafkaLoad(tools, server), self.plan, series)
                    for row in rows:
                        with _step(f"{name}, {row}", self.errors):
                            KAFKA_ROWS[row](trial)


def _tables(results: dict[str, Series], plan: Plan) -> Iterator[str]:
    if found := {name: results[name] for name in SERVERS if name in results}:
        yield str(Table(found, plan))
    if results.keys() & baseline.BUILDS:
        yield baseline.table(results, plan)
    for group, (_, _, table) in ALONE.items():
        if results.get(group):
            yield str(table(results[group], plan))
    keys = {name: KAFKA_PREFIX + name for name in KAFKA_SERVERS}
    if found := {name: results[key] for name, key in keys.items() if key in results}:
        yield str(KafkaTable(found, plan))


def main() -> None:
    arguments = _arguments()
    plan = Plan(*(getattr(arguments, field.name) for field in dataclasses.fields(Plan)))
    directory: Path = arguments.directory
    directory.mkdir(parents=True, exist_ok=True)
    description = machine.describe(directory)
    earlier = _earlier(arguments.join, plan, description) if arguments.join else {}
    old = _program(arguments.baseline, "--baseline") if arguments.baseline else None
    binary = _binary()
    _check_needs(arguments, plan)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    results: dict[str, Series] = {}
    errors: list[str] = []
    began = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="data-", dir=directory) as data:
            machine.settle()
            run = Run(arguments, plan, binary, Path(data), results, errors)
            if old:
                run.beside_baseline(old)
            else:
                run.beside_rocketmq()
            run.alone()
            run.beside_kafka()
    except KeyboardInterrupt:
        errors.append("interrupted")

    for name, series in earlier.items():
        results[name] = series | results.get(name, {})
    raw = {"machine": description, "plan": plan, "results": results, "errors": errors}
    path = directory / time.strftime("%Y%m%d-%H%M%S.json")
    path.write_text(json.dumps(raw, indent=1, default=dataclasses.asdict))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results))
    print(*_tables(results, plan), sep="\n\n")
    print(f"- Machine: {description}.")
    print(f"\nTook {time.monotonic() - began:.0f} s. Every round is in {path}", file=sys.stderr)
    if errors:
        sys.exit("\n".join(["The table is incomplete:", *errors]))


if __name__ == "__main__":
    main()
