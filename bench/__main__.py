"""`make bench`. Exits 1 if a target is missed, and 2 if it cannot run."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click

from bench import capture, fleet, large_policy, memory, operations, overlay, promises, proxies, rates, report
from bench.proxies import Proxy
from bench.results import Row
from bench.stage import CannotRun, Stage, need, open_stage

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"

_PROMISES = {
    "reload-stall": promises.reload_stall,
    "reload-delay": promises.reload_delay,
    "decision": promises.decision_cost,
    "upload-limit": promises.upload_limit,
    "many-clients": large_policy.large_policy,
    "run": promises.jail_start,
    "overlay": overlay.overlay,
    "token": fleet.token_cost,
    "capture": capture.captured_download,
    "model-request": operations.model_request,
    "watched-upload": operations.watched_upload,
}
ROWS = [*rates.CONTESTS, "idle", "large-policy", *_PROMISES, "bodies", "bodies-http2"]
_PEERS = {proxy.name.lower().replace(" ", "-"): proxy for proxy in proxies.BUILT_IN}


def _measure(
    stage: Stage, keys: Sequence[str], chosen: Sequence[Proxy], rounds: int, seconds: float
) -> Iterator[Row]:
    if contests := [key for key in keys if key in rates.CONTESTS]:
        yield from rates.compare(stage, contests, chosen, rounds, seconds)
    if "idle" in keys:
        yield from memory.idle_tunnels(stage, chosen)
    if "large-policy" in keys:
        yield from rates.large_policy(stage, rounds, seconds)
    for key in filter(_PROMISES.__contains__, keys):
        yield from _PROMISES[key](stage, rounds)
    if "bodies" in keys:
        yield from memory.large_bodies(stage)
    if "bodies-http2" in keys:
        yield from memory.http2_bodies(stage)


def _some_of(known: Sequence[str], text: str | None, flag: str) -> list[str]:
    wanted = known if text is None else text.lower().split(",")
    if unknown := [name for name in wanted if name not in known]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=flag)
    return [name for name in known if name in wanted]


def _other_proxies(peers: Sequence[str], starts: Sequence[str]) -> list[Proxy]:
    commands = dict(start.partition("=")[::2] for start in starts)
    others = []
    for name, port in (peer.partition("=")[::2] for peer in peers):
        if not (name and port.isdecimal() and 0 < int(port) < 20_000):
            raise click.UsageError("write --peer NAME=PORT, with a port below 20000")
        if name.lower().replace(" ", "-") in _PEERS:
            raise click.UsageError(f"{name} is built in: give yours another name")
        if not (command := commands.pop(name, None)):
            raise click.UsageError(
                f"the network is sealed, so {name} must be started inside it: add --start '{name}=COMMAND'"
            )
        others.append(proxies.other(name, int(port), command))
    if commands:
        raise click.UsageError(f"--start needs its --peer {next(iter(commands))}=PORT")
    return others


def _save(rows: Sequence[Row], setting: str) -> Path:
    path = ROOT / ".cache" / "bench" / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    described = [asdict(row) for row in rows]
    for row, fields in zip(rows, described, strict=True):
        for target, judged in zip(row.targets, fields["targets"], strict=True):
            judged |= {"figure": row.figure(target), "verdict": row.verdict(target)}
    path.write_text(json.dumps({"setting": setting, "rows": described}, indent=1) + "\n")
    return path


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--rows", "row_names", metavar="A,B", help=f"Only these, of: {', '.join(ROWS)}.")
@click.option("--only", metavar="A,B", help=f"Beside egressguard only these, of: {', '.join(_PEERS)}.")
@click.option("--rounds", type=click.IntRange(1, 99), default=5, help="Turns for each proxy in a timed row.")
@click.option("--seconds", type=click.FloatRange(0.1, 60), default=1.0, help="The length of a turn.")
@click.option("--peer", multiple=True, metavar="NAME=PORT", help="Add a proxy on 127.0.0.1. Needs --start.")
@click.option(
    "--start", multiple=True, metavar="NAME=COMMAND", help="The shell command that runs that proxy."
)
@click.option("--docs", is_flag=True, help="Rewrite the tables and the plot of docs/performance.md.")
def main(
    row_names: str | None,
    only: str | None,
    rounds: int,
    seconds: float,
    peer: Sequence[str],
    start: Sequence[str],
    docs: bool,
) -> None:
    """Measure egressguard and its peers in a sealed network."""
    if docs and (row_names or only):
        raise click.UsageError("--docs replaces every figure, so it needs a full run")
    keys = _some_of(ROWS, row_names, "--rows")
    names = _some_of(list(_PEERS), only and f"{only},egressguard", "--only")
    chosen = [*(_PEERS[name] for name in names), *_other_proxies(peer, start)]
    if "http" in keys:
        need("wrk", "wrk")
    setting = f"{report.machine(proxy.name for proxy in chosen)} Rounds: {rounds}, of {seconds:g} s a turn."
    if (load := os.getloadavg()[0]) > 1:
        click.echo(f"The machine is busy (load {load:.1f}), so the figures will be noisy.", err=True)

    began, rows = time.monotonic(), []
    try:
        with open_stage() as stage:
            for row in _measure(stage, keys, chosen, rounds, seconds):
                rows.append(row)
                click.echo(f"{time.monotonic() - began:4.0f} s  {row.title}", err=True)
    finally:
        if rows:
            click.echo(f"Every sample is in {os.path.relpath(_save(rows, setting))}", err=True)

    tables = (report.comparison(rows), report.cautions(rows), report.ratios(rows))
    sections = {
        "setting": setting,
        "comparison": "\n\n".join(filter(None, tables)),
        "targets": report.targets(rows),
    }
    click.echo("\n\n".join(filter(None, sections.values())))
    if docs:
        from bench.plot import draw

        draw(rows, PAGE.with_suffix(".png"))
        sections["comparison"] = f"![The table below, as bars](performance.png)\n\n{sections['comparison']}"
        PAGE.write_text(report.rewrite(PAGE.read_text(), sections))
    sys.exit(any(row.verdict(target).startswith("missed") for row in rows for target in row.targets))


if __name__ == "__main__":
    try:
        main(prog_name="python -m bench")
    except CannotRun as error:
        click.echo(f"bench: {error}", err=True)
        sys.exit(2)
