"""Waits on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Clients rebalance by themselves after 20 seconds and give up a long poll after 15, so what
# happens within this time was the broker's doing.
PROMPTLY = 10
# Long enough for a few of the clients' own timers.
PATIENTLY = 90


def now() -> int:
    """The time as clients and servers tell it, in milliseconds."""
    return time.time_ns() // 1_000_000


def eventually(check: Callable[[], T], seconds: float = PROMPTLY) -> T:
    """Repeats `check` until its assertions hold, and fails with the last that did not."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return check()
        except AssertionError as failure:
            if time.monotonic() > deadline:
                failure.add_note(f"It was still so after {seconds} seconds.")
                raise
        time.sleep(0.05)


def becomes(read: Callable[[], T], expected: T, seconds: float = PROMPTLY) -> None:
    def check() -> None:
        assert read() == expected

    eventually(check, seconds)
