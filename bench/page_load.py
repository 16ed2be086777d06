"""Whether an open review page slows tunnels: python -m bench.page_load

Each round starts a guard on a large log twice: once with no page, once with a page that polls as the real
one does. The page's reader is at work all the while, as the load keeps adding to the log.
"""

import argparse
import shutil
import statistics
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from bench.log_reading import MILLION, ordinary, write_log
from bench.proxies import policy, route_of
from bench.rates import CONTESTS
from bench.stage import CannotRun, Stage, open_stage
from tests.lab.guard import Guard
from tests.review.scene import review_url

_KEYS = ("setup", "tunnels", "throughput")
_POLL_SECONDS = 2


@contextmanager
def open_page(guard: Guard) -> Iterator[None]:
    path, closed = f"/review.json?{urlsplit(review_url(guard)).query}", threading.Event()
    statuses = [guard.admin(path)[0]]

    def poll() -> None:
        while not closed.wait(_POLL_SECONDS):
            statuses.append(guard.admin(path)[0])

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        yield
    finally:
        closed.set()
        poller.join()
    if set(statuses) != {200} or len(statuses) < 2:
        raise CannotRun(f"the page was not served while the load ran: {statuses}")


def measure(stage: Stage, logs: Path, with_page: bool, seconds: float) -> list[float]:
    folder = stage.new_folder()
    shutil.copytree(logs, folder / "log")
    guard = Guard(stage, folder, policy(), log_rotate="10GB", log_budget="none")
    try:
        route = route_of(guard.start())
        with open_page(guard) if with_page else nullcontext():
            outcomes = [CONTESTS[key].load(stage, route, seconds) for key in _KEYS]
    finally:
        guard.stop()
        shutil.rmtree(folder)
    if any(outcome.failed for outcome in outcomes):
        raise CannotRun("some tunnels failed")
    return [CONTESTS[key].figure(outcome) for key, outcome in zip(_KEYS, outcomes, strict=True)]


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each load")
    options = parser.parse_args()
    results: dict[bool, list[list[float]]] = {False: [], True: []}
    with open_stage() as stage:
        logs = stage.new_folder()
        write_log(logs / "decisions.jsonl", ordinary, 2 * MILLION)
        for round_number in range(options.rounds):
            for with_page in (False, True) if round_number % 2 else (True, False):
                results[with_page].append(measure(stage, logs, with_page, options.seconds))
    print("| Median (range) | No page | Page open | Ratio |\n|---|---|---|---|")
    for position, key in enumerate(_KEYS):
        closed, opened = ([figures[position] for figures in results[side]] for side in (False, True))
        ratio, contest = statistics.median(opened) / statistics.median(closed), CONTESTS[key]
        print(f"| {contest.title}, {contest.unit} | {_spread(closed)} | {_spread(opened)} | {ratio:.2f} |")


if __name__ == "__main__":
    try:
        main()
    except CannotRun as error:
        sys.exit(f"bench: {error}")
