"""How each row of the table is measured."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import machine
from load import Load, Round
from machine import GB, MB
from servers import Apogee

BODY_BYTES = 1024
PIPELINED = "send --connections 4 --in-flight 64"
DELIVER = "deliver --topic deliver --rate 10000"
CATCH_UP_RATE = 50_000
# A warm-up has at most this many steps, and takes two thirds of them whatever it sees: a JVM
# can stand still for a while and then improve again.
WARM_STEPS = 9

Series = dict[str, list[Round]]
"""One server's rounds, by the name of what they measured."""


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    warm_seconds: float
    backlog_gb: float
    stored_gb: tuple[float, float]


class Trial:
    """One running server. Each public method measures a row, and adds its rounds to `series`."""

    def __init__(self, load: Load, plan: Plan, series: Series) -> None:
        self._load = load
        self._server = load.server
        self._plan = plan
        self._series = series
        self._filled = 0

    def idle(self) -> None:
        time.sleep(1)
        self._keep("idle", Round({"idle_mb": machine.anonymous_mb(self._server.pid)}))

    def warm_sends(self) -> None:
        """For a JVM. What it sends becomes the backlog to pull."""
        step = _duration(self._plan.warm_seconds / WARM_STEPS)
        self._warm("warm sends", f"{PIPELINED} --topic backlog {step}")
        self._filled += sum(int(each.figures["messages"]) for each in self._series["warm sends"])

    def pipelined(self) -> None:
        self._timed({"pipelined": PIPELINED})

    def blocking(self) -> None:
        self._timed({"blocking": "send --connections 64 --in-flight 1"})

    def single(self) -> None:
        self._timed({"single": "send --connections 1 --in-flight 1"})

    def deliver(self) -> None:
        if not isinstance(self._server, Apogee):
            step = _duration(self._plan.warm_seconds / WARM_STEPS / 6)
            self._warm("warm deliver", f"{DELIVER} {step}")
        self._timed({"deliver": DELIVER})

    def pull(self) -> None:
        pull = f"pull --topic backlog --messages {self._fill(self._plan.backlog_gb)}"
        if isinstance(self._server, Apogee):
            for _ in range(self._plan.rounds):
                machine.drop_from_page_cache(self._server.data)
                self._run("cold pull", pull)
        else:
            self._warm("warm pulls", pull)
        for _ in range(self._plan.rounds):
            self._run("pull", pull)

    def catch_up(self) -> None:
        # The target is Apogee's alone, and a round can take a server that falls behind 20 s.
        for _ in range(self._plan.rounds if isinstance(self._server, Apogee) else 1):
            load = f"deliver --topic behind --rate {CATCH_UP_RATE} --behind 5s --duration 10s"
            self._run("catch-up", load)

    def queues(self) -> None:
        wide = f"{PIPELINED} --topic wide --queues 10000"
        self._timed({"8 queues": PIPELINED, "10000 queues": wide})

    def restart(self) -> None:
        """Kills Apogee under load, times its return, and samples its memory under a short load."""
        server = self._server
        assert isinstance(server, Apogee)
        for size, gigabytes in zip(("small", "large"), self._plan.stored_gb, strict=True):
            self._fill(gigabytes)
            for _ in range(self._plan.rounds):
                self._kill_under_load(server)
                started = server.start()
                first = self._load.run("first-send --topic backlog --timeout 60s")
                server.wait_until_ready()
                sends = self._load.run(f"{PIPELINED} --topic backlog --bytes 100MB")
                pulls = self._load.run("pull --topic backlog --messages 100000")
                files = filter(lambda path: path.is_file(), server.data.rglob("*"))
                figures = {
                    "start_s": first.report["first_send"]["unix_time"] - started,
                    "peak_mb": max(each.figures["peak_mb"] for each in (first, sends, pulls)),
                    "failed": sends.figures["failed"],
                    "on_disk_gb": sum(path.stat().st_blocks for path in files) * 512 / GB,
                }
                self._keep(f"restart {size}", Round(figures, first.report))

    def _kill_under_load(self, server: Apogee) -> None:
        enough = machine.bytes_written(server.pid) + 50 * MB
        with self._load.running(f"{PIPELINED} --topic backlog --duration 60s") as generator:
            while machine.bytes_written(server.pid) < enough:
                if generator.poll() is not None:
                    raise RuntimeError(f"The load ended before the kill: {generator.communicate()}")
                time.sleep(0.01)
            server.kill()

    def _fill(self, gigabytes: float) -> int:
        """Tops the topic `backlog` up to this much of bodies, and says how many those are."""
        wanted = int(gigabytes * GB / BODY_BYTES)
        while (missing := wanted - self._filled) > 0:
            fill = self._run("fill", f"{PIPELINED} --topic backlog --bytes {missing * BODY_BYTES}")
            self._filled += int(fill.figures["messages"])
        return wanted

    def _timed(self, loads: dict[str, str]) -> None:
        """A second of each load that does not count, and then their rounds, interleaved."""
        for name, load in loads.items():
            self._run(f"before {name}", f"{load} {_duration(min(1, self._plan.seconds))}")
        for _ in range(self._plan.rounds):
            for name, load in loads.items():
                self._run(name, f"{load} {_duration(self._plan.seconds)}")

    def _warm(self, name: str, load: str) -> None:
        """Repeats a load until two steps running better neither rate nor CPU by 3%."""
        scores: list[tuple[float, float]] = []
        for step in range(1, WARM_STEPS + 1):
            figures = self._run(name, load).figures
            scores.append((figures["per_second"], 1 / max(figures["cpu_us"], 1e-3)))
            improving = step < WARM_STEPS * 2 / 3 or any(
                max(score[-2:]) > 1.03 * max(score[:-2]) for score in zip(*scores, strict=True)
            )
            if not improving:
                return
        figures["still_improving"] = True

    def _run(self, name: str, load: str) -> Round:
        return self._keep(name, self._load.run(load))

    def _keep(self, name: str, result: Round) -> Round:
        self._series.setdefault(name, []).append(result)
        figures = (f"{key}={value:.6g}" for key, value in _brief(result.figures).items())
        print(f"  {name}:", *figures, file=sys.stderr)
        for reason, count in result.report.get("sent", {}).get("failures", {}).items():
            print(f"    {count} failed: {reason}", file=sys.stderr)
        return result


def _brief(figures: dict[str, float]) -> dict[str, float]:
    shown = {key: round(value, 2 if value < 100 else 0) for key, value in figures.items()}
    return {key: value for key, value in shown.items() if value and key != "messages"}


def _duration(seconds: float) -> str:
    return f"--duration {max(1, round(seconds * 1000))}ms"


# In the order they run. A JVM keeps one store for all of them, so it pulls first, while its backlog
# is the newest data, and is overloaded last.
ROWS: dict[str, Callable[[Trial], None]] = {
    "pull": Trial.pull,
    "pipelined": Trial.pipelined,
    "blocking": Trial.blocking,
    "single": Trial.single,
    "deliver": Trial.deliver,
    "catch-up": Trial.catch_up,
    "queues": Trial.queues,
    "restart": Trial.restart,
}
APOGEE_ONLY = {"queues", "restart"}
