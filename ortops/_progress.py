"""Progress bars on standard error. They draw only on a terminal; a log gets one line a stage."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """A running clock, for long work that cannot say how far it has come."""
    if not sys.stderr.isatty():
        print(f"{description}...", file=sys.stderr, flush=True)
        yield
        return
    finished = threading.Event()
    with tqdm(desc=description, bar_format="{desc} [{elapsed}]") as bar:

        def tick() -> None:
            while not finished.wait(1):
                bar.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            finished.set()


@contextlib.contextmanager
def fusion_progress() -> Iterator[Callable[[str, int, int], None]]:
    """The `progress` callback of `ortops.fuse`, drawn as one bar for each stage."""
    bars: dict[str, tqdm] = {}

    def update(name: str, done: int, total: int) -> None:
        if name not in bars:
            close()
            in_bytes = name == "writing"
            unit = "B" if in_bytes else "block"
            bars[name] = tqdm(desc=name, unit=unit, unit_scale=in_bytes, leave=False, disable=None)
        bars[name].total = total
        bars[name].update(done - bars[name].n)

    def close() -> None:
        for bar in bars.values():
            bar.close()

    try:
        yield update
    finally:
        close()
