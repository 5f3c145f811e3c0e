"""Turns the rounds into a Markdown table, and judges each against its target."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from load import Round
from rocketmq import VERSION
from rows import CATCH_UP_RATE, Plan, Series
from servers import APOGEE, ROCKETMQ, ROCKETMQ_SYNC, SERVERS

HEADING = ["Work", "Apogee, with fsync", f"RocketMQ {VERSION}, no fsync", "RocketMQ, `SYNC_FLUSH`"]
HEADING += ["Ratio", "Target", "Met"]
UNITS = {"per_second": "/s", "us": " µs", "mb": " MB", "s": " s"}
# The rest of a "from disk" round may come from the broker's own cache of its newest messages.
MIN_DISK_SHARE = 0.9
# Two samples of a process's memory are never quite equal.
MEMORY_NOISE = 1.05

Line = list[str]


@dataclass
class Measure:
    """One figure over some rounds. It is false if there were none."""

    rounds: list[Round]
    figure: str

    def __bool__(self) -> bool:
        return bool(self.values())

    def values(self, figure: str = "") -> list[float]:
        figure = figure or self.figure
        return [each.figures[figure] for each in self.rounds if figure in each.figures]

    def median(self) -> float:
        return median(self.values())

    def lost(self) -> int:
        return int(sum(self.values("failed") + self.values("undelivered")))

    def __str__(self) -> str:
        if not (values := self.values()):
            return ""
        unit = next(unit for ending, unit in UNITS.items() if self.figure.endswith(ending))
        text = _number(self.median()) + unit
        if len(values) > 1:
            text += f" ({_number(min(values))} to {_number(max(values))})"
        if self.figure != "cpu_us" and (cpu := self.values("cpu_us")):
            text += f"; {_number(median(cpu))} µs CPU"
        return text + (f"; {self.lost():,} failed" if self.lost() else "")


def _number(value: float) -> str:
    """To three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def _judge(ours: Measure, base: Measure, bound: float) -> Line:
    """The cells for ratio, target and verdict. A rate must reach `bound`, and a cost stay in it."""
    is_rate = ours.figure == "per_second"
    target = f"at {'least' if is_rate else 'most'} {bound:g}"
    if not ours or not base or not base.median():
        return ["", target, ""]
    ratio = ours.median() / base.median()
    met = ratio >= bound if is_rate else ratio <= bound
    return [_number(ratio), target, _verdict(met and not ours.lost())]


class Table:
    def __init__(self, results: dict[str, Series], plan: Plan) -> None:
        self._results = results
        self._plan = plan

    def __str__(self) -> str:
        measured = [line for line in self._lines() if any(line[1:4])]
        lines = [HEADING, ["---"] * len(HEADING), *measured]
        rows = (f"| {' | '.join(line)} |" for line in lines)
        return "\n".join([*rows, "", *(f"- {note}" for note in self._notes())])

    def _measure(self, server: str, series: str, figure: str) -> Measure:
        return Measure(self._results.get(server, {}).get(series, []), figure)

    def _lines(self) -> Iterator[Line]:
        versus = self._versus
        yield versus("Pipelined sends: 4 connections, 64 in flight each", "pipelined", 5)
        yield versus("The same, server CPU per message", "pipelined", 0.1, "cpu_us")
        yield versus("Blocking sends: 64 connections, one at a time", "blocking", 1.5)
        yield versus("One send at a time, p50", "single", 0.5, "p50_us", ROCKETMQ_SYNC)
        yield versus("Send to a waiting consumer at 10,000/s, p99", "deliver", 1, "p99_us")
        yield versus("Pulling a backlog that was read before", "pull", 2)
        yield self._cold_pull()
        yield self._catch_up()
        yield self._queues()
        yield from self._memory()
        yield from self._restarts()

    def _versus(
        self, work: str, series: str, bound: float, figure: str = "per_second", peer: str = ROCKETMQ
    ) -> Line:
        measures = {server: self._measure(server, series, figure) for server in SERVERS}
        ratio, target, met = _judge(measures[APOGEE], measures[peer], bound)
        target += " of `SYNC_FLUSH`" if peer == ROCKETMQ_SYNC else ""
        return [work, *map(str, measures.values()), ratio, target, met]

    def _cold_pull(self) -> Line:
        ours = self._measure(APOGEE, "cold pull", "per_second")
        peers = [self._measure(server, "pull", "per_second") for server in SERVERS[1:]]
        ratio, target, met = _judge(ours, peers[0], 1)
        if ours and (share := min(ours.values("disk_share"))) < MIN_DISK_SHARE:
            met = f"**unknown**: only {share:.0%} came from disk"
        work = "Pulling it from disk (RocketMQ: from its page cache)"
        return [work, *map(str, [ours, *peers]), ratio, target, met]

    def _catch_up(self) -> Line:
        cells, met = [], ""
        for server in SERVERS:
            rate = self._measure(server, "catch-up", "per_second")
            if not rate:
                cells.append("")
                continue
            times = rate.values("caught_up_s")
            always = len(times) == len(rate.rounds)
            outcome = f"caught up in {len(times)} of {len(rate.rounds)} rounds"
            if always:
                outcome = f"caught up in {_number(median(times))} s"
                outcome += f" (at worst {_number(max(times))})" if len(times) > 1 else ""
            cells.append(f"{outcome}; sends at {rate}" + ("" if rate.lost() else "; none failed"))
            if server == APOGEE:
                kept_pace = min(rate.values()) >= 0.98 * CATCH_UP_RATE
                met = _verdict(always and kept_pace and not rate.lost())
        work = f"A consumer five seconds behind, at {CATCH_UP_RATE:,} sends a second"
        return [work, *cells, "", "catches up at the full rate, and no send fails", met]

    def _queues(self) -> Line:
        wide, narrow = (self._measure(APOGEE, f"{n} queues", "per_second") for n in (10000, 8))
        ratio, target, met = _judge(wide, narrow, 0.9)
        cell = f"{wide}. Over 8: {narrow}" if wide else ""
        work = "Pipelined sends over 10,000 queues"
        return [work, cell, "", "", ratio, f"{target} of our rate over 8", met]

    def _memory(self) -> Iterator[Line]:
        idle = [self._measure(server, "idle", "idle_mb") for server in SERVERS]
        met = _verdict(idle[0].median() <= 20) if idle[0] else ""
        yield ["Anonymous memory, idle", *map(str, idle), "", "at most 20 MB", met]

        cells, met = [], ""
        for server in SERVERS:
            names = self._results.get(server, {})
            peaks = [(mb, n) for n in names for mb in self._measure(server, n, "peak_mb").values()]
            peak, name = max(peaks, default=(0, ""))
            cells.append(f"{_number(peak)} MB ({name})" if peaks else "")
            if server == APOGEE and peaks:
                met = _verdict(peak <= 128)
        yield ["Anonymous memory, the peak of every row", *cells, "", "at most 128 MB", met]

        small, large = (
            self._measure(APOGEE, f"restart {s}", "peak_mb") for s in ("small", "large")
        )
        ratio, _, met = _judge(large, small, MEMORY_NOISE)
        little, much = (f"{gigabytes:g} GB" for gigabytes in self._plan.stored_gb)
        cell = f"{large}. With {little}: {small}" if large else ""
        work = f"Anonymous memory, after a restart and a short load, with {much} stored"
        target = f"no more than with {little}, allowing {MEMORY_NOISE - 1:.0%} for noise"
        yield [work, cell, "", "", ratio, target, met]

    def _restarts(self) -> Iterator[Line]:
        for size, gigabytes in zip(("small", "large"), self._plan.stored_gb, strict=True):
            start = self._measure(APOGEE, f"restart {size}", "start_s")
            met = _verdict(max(start.values()) <= 1 and not start.lost()) if start else ""
            work = (
                f"Start to first acknowledged send, after `kill -9`, with {gigabytes:g} GB stored"
            )
            yield [work, str(start), "", "", "", "within 1 s, every time", met]

    def _notes(self) -> Iterator[str]:
        plan = self._plan
        yield (
            f"Bodies are 1 KiB. A figure is the median of {plan.rounds} rounds, with the lowest "
            f"and highest in brackets. A round sends for {plan.seconds:g} s, or pulls "
            f"{plan.backlog_gb:g} GB. CPU is the server's user and system time for each message."
        )
        yield "A ratio is Apogee over RocketMQ's default, unless its target says otherwise."
        if self._results.keys() - {APOGEE}:
            yield "RocketMQ's figures are its broker's alone, with the whole heap touched at start."
        if own := self._measure(APOGEE, "pipelined", "load_user_us"):
            system = _number(median(own.values("load_system_us")))
            user = _number(own.median())
            yield f"The load itself took {user} µs of user and {system} µs of system time a send."
        for size, gigabytes in zip(("small", "large"), plan.stored_gb, strict=True):
            if held := self._measure(APOGEE, f"restart {size}", "on_disk_gb").values():
                yield (
                    f"Each restart's load adds to the {gigabytes:g} GB of bodies: the files took "
                    f"{_number(min(held))} to {_number(max(held))} GB."
                )
        for server, series in self._results.items():
            for name, rounds in series.items():
                if rounds[-1].figures.get("still_improving"):
                    yield f"`{server}` was still improving when its step `{name}` reached its cap."
