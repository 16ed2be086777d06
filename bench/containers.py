"""Many containers share one guard: python -m bench.containers. It needs root, and tests/docker/prepare.

It reports the start time of one, and what all of them use while idle. It then checks that each reaches only
its own host, and that the log names the one that misbehaved. Nothing in it has a route out.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from bench import processes
from tests.docker.engine import Engine, World, docker
from tests.docker.fleet import Fleet

_STARTS = 5


def _start_seconds(fleet: Fleet, name: str, *flags: str) -> float:
    """From typing the command until the container's shell has answered."""
    agent = fleet.prepare(name)
    began = time.monotonic()
    agent.open(*fleet.flags(name), *flags).output("true")
    seconds = time.monotonic() - began
    assert agent.finish() == 0, agent.messages
    return seconds


def _members(fleet: Fleet) -> dict[str, list[int]]:
    """The processes of the fleet, by their kind."""
    names = [name + end for name in fleet.operator.containers() for end in ("", "-relay")]
    firsts = docker("inspect", "--format={{.State.Pid}}", *names).stdout.split()
    shims = [int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) for pid in firsts]
    tops = {
        "run and its docker client": [agent.process.pid for agent in fleet.agents.values()],
        "containers and their shims": shims,
        "the guard": [fleet.guard.pid],
    }
    return {kind: [pid for top in pids for pid in processes.family(top)] for kind, pids in tops.items()}


def _processor_seconds(pids: list[int]) -> float:
    # These are the clocks of clock_getcpuclockid(3). The ticks in /proc are too coarse for idle processes.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _memory_bytes(pids: list[int]) -> int:
    """Each shared page is counted once."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def _report_idle(fleet: Fleet, seconds: float) -> None:
    members = _members(fleet)
    members["all"] = [pid for pids in members.values() for pid in pids]
    before = {kind: _processor_seconds(pids) for kind, pids in members.items()}
    time.sleep(seconds)
    used = {kind: _processor_seconds(pids) - before[kind] for kind, pids in members.items()}
    for kind, pids in members.items():
        click.echo(f"idle, {kind}: {used[kind] / seconds:.2%} of a core, {_memory_bytes(pids) / 1e6:,.0f} MB")


@click.command()
@click.option("--containers", "count", type=click.IntRange(2, 200), default=50, show_default=True)
@click.option("--idle", type=click.FloatRange(1, 600), default=30, show_default=True, help="In seconds.")
def main(count: int, idle: float) -> None:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="egressguard-bench-")))
        engine = Engine(folder)
        cleanup.callback(engine.clean_up)
        engine.import_base()
        fleet = Fleet(folder / "fleet", engine, World(engine))
        cleanup.callback(fleet.close)

        # The first start also makes the bundles of roots.
        _start_seconds(fleet, "first")
        for label, flags in (("plain", ()), ("verified", ("--verify",))):
            times = [_start_seconds(fleet, f"{label}-{number}", *flags) for number in range(_STARTS)]
            click.echo(f"start of one, {label}: {statistics.median(times):.2f} s (the median of {_STARTS})")
        for number in range(count):
            fleet.add(f"agent-{number}")
            fleet.agents[f"agent-{number}"].output("true")
        fleet.check_own_hosts()
        _report_idle(fleet, idle)
        fleet.check_that_the_log_names(f"agent-{count // 2}")
        fleet.check_isolation()
        click.echo(f"passed: each of {count} reached only its own host, and the log named the culprit.")


if __name__ == "__main__":
    main()
