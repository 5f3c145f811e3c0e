"""Compares two builds of Apogee on the rows of one broker. The new one makes the load for both."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import servers
from load import Load
from measure import Line, Measure, markdown, number
from rows import FLAGS, ROWS, Plan, Series, Trial

BUILDS = ["new", "old"]
# Steps that only prepare a row, or check it.
UNSHOWN = ("before ", "warm ", "fill", "audit ")
FIGURES = {
    "per_second": "rate",
    "cpu_us": "server CPU per message",
    "p50_us": "p50",
    "p99_us": "p99",
    "peak_mb": "peak anonymous memory",
    "caught_up_s": "catching up",
    "drained_s": "draining",
    "start_s": "start",
    "lookup_ms": "time",
}


def measure(
    row: str, binaries: dict[str, Path], data: Path, plan: Plan, results: dict[str, Series]
) -> None:
    """Each round has a fresh server, and the builds take turns at going first."""
    order, once = [*BUILDS], dataclasses.replace(plan, rounds=1)
    for _ in range(plan.rounds):
        for build in order:
            found: Series = {}
            with servers.fresh_apogee(data / build, binaries[build], FLAGS.get(row, ())) as server:
                ROWS[row](Trial(Load(binaries["new"], server), once, found))
            for name, rounds in found.items():
                results.setdefault(build, {}).setdefault(name, []).extend(rounds)
        order.reverse()


def table(results: dict[str, Series], plan: Plan) -> str:
    note = (
        f"A figure is the median of {plan.rounds} rounds, with the lowest and highest in brackets. "
        "Each round has a fresh server, and the builds alternate."
    )
    return markdown(["Row", "New", "Old", "New over old"], _lines(results), [note])


def _lines(results: dict[str, Series]) -> Iterator[Line]:
    for name in (name for name in results.get("new", {}) if not name.startswith(UNSHOWN)):
        for figure, text in FIGURES.items():
            new, old = (Measure(results.get(build, {}).get(name, []), figure) for build in BUILDS)
            if new and old:
                ratio = number(new.median() / old.median()) if old.median() else ""
                yield [f"{name}: {text}", *(it.spread() + it.flaws() for it in (new, old)), ratio]
