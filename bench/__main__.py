"""`make bench`. Exits 1 if a target is missed, and 2 if it cannot run."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from bench import (
    builds,
    costs,
    installs,
    jail,
    memory,
    model_stream,
    nginx,
    npm_document,
    operations,
    promises,
    proxies,
    rates,
    report,
    workspace,
)
from bench.proxies import Proxy
from bench.results import Figures, Row
from bench.stage import Build, CannotRun, Stage, open_stage
from tests.lab.guard import ROOT

PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
# The samples behind the page, so that a few rows can be measured again.
PUBLISHED = ROOT / "bench" / "figures.jsonl"


@dataclass(frozen=True)
class Plan:
    proxies: Sequence[Proxy]
    rounds: int
    seconds: float
    release: Path | None

    @property
    def slow_rounds(self) -> int:
        """For the rows whose turns take seconds."""
        return (self.rounds + 1) // 2


_UNCOMPARED: dict[str, Callable[[Stage, Plan], Iterable[Row]]] = {
    "http2-share": lambda stage, plan: rates.http2_against_http1(stage, plan.rounds, plan.seconds),
    "model-stream": lambda stage, plan: model_stream.model_stream(stage, plan.slow_rounds),
    "idle": lambda stage, plan: memory.idle_tunnels(stage, plan.proxies),
    "pip": lambda stage, plan: installs.pip_install(stage, plan.rounds),
    "pip-min-age": lambda stage, plan: installs.pip_under_min_age(stage, plan.rounds),
    "npm-document": lambda stage, plan: npm_document.large_document(stage, plan.slow_rounds),
    "git": lambda stage, plan: installs.git_clone(stage, plan.slow_rounds),
    "run": lambda stage, plan: jail.start(stage, plan.slow_rounds, plan.release),
    "capture": lambda stage, plan: jail.captured_download(stage, plan.slow_rounds),
    "workspace": lambda stage, plan: workspace.workspace(stage, plan.slow_rounds),
    "large-policy": lambda stage, plan: rates.large_policy(stage, plan.rounds, plan.seconds),
    "decision": lambda stage, plan: costs.decision(stage, plan.slow_rounds),
    "reload-stall": lambda stage, plan: promises.reload_stall(stage, plan.slow_rounds),
    "reload-delay": lambda stage, plan: promises.reload_delay(stage, plan.slow_rounds),
    "many-clients": lambda stage, plan: costs.many_clients(stage, plan.slow_rounds),
    "token": lambda stage, plan: costs.token(stage, plan.rounds, plan.seconds),
    "model-request": lambda stage, plan: operations.model_request(stage, plan.slow_rounds),
    "watched-upload": lambda stage, plan: operations.watched_upload(stage, plan.slow_rounds),
    "upload-limit": lambda stage, _: promises.upload_limit(stage),
    "bodies": lambda stage, _: memory.large_bodies(stage),
    "bodies-http2": lambda stage, _: memory.http2_bodies(stage),
}
ROWS = [*rates.CONTESTS, *_UNCOMPARED]
_PEERS = {proxy.name.lower().replace(" ", "-"): proxy for proxy in proxies.BUILT_IN}


def _measure(stage: Stage, keys: Sequence[str], plan: Plan) -> Iterator[tuple[str, list[Row]]]:
    if contests := [key for key in keys if key in rates.CONTESTS]:
        with ExitStack() as running:
            routes = {proxy: running.enter_context(proxy.start(stage)) for proxy in plan.proxies}
            for key in contests:
                yield key, list(rates.compare(stage, key, routes, plan.rounds, plan.seconds))
    for key in filter(_UNCOMPARED.__contains__, keys):
        yield key, list(_UNCOMPARED[key](stage, plan))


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


def _build(program: Path, workers: int | None) -> Build:
    has_workers = "--workers" in builds.says(program, "serve", "--help")
    return Build(program.absolute(), workers or (len(os.sched_getaffinity(0)) if has_workers else 1))


def _figures_to_keep(setting: str, keys: Sequence[str]) -> Figures:
    if keys == ROWS or not PUBLISHED.exists():
        return Figures(setting)
    if (kept := Figures.load(PUBLISHED)).setting != setting:
        raise CannotRun(
            f"the page has another setting, so run every row.\nThen: {kept.setting}\nNow:  {setting}"
        )
    return kept


def _publish(figures: Figures) -> None:
    rows = figures.rows
    sections = {
        "setting": figures.setting,
        "comparison": f"{report.comparison(rows)}\n\n{report.cautions(rows)}",
        "targets": report.targets(rows),
    }
    PAGE.write_text(report.rewrite(PAGE.read_text(), sections))
    README.write_text(report.rewrite(README.read_text(), {"headline": report.headline(rows)}))
    # Only this needs matplotlib.
    from bench.plot import draw

    draw(rows, PAGE.with_suffix(".png"))


_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--rows", "row_names", metavar="A,B", help=f"Only these, of: {', '.join(ROWS)}.")
@click.option("--only", metavar="A,B", help=f"Beside egressguard only these, of: {', '.join(_PEERS)}.")
@click.option("--rounds", type=click.IntRange(1, 99), default=7, help="Slow rows take half as many.")
@click.option("--seconds", type=click.FloatRange(0.1, 60), default=0.5, help="The length of a timed turn.")
@click.option("--guard", type=_PROGRAM, default=Build.program, help="The egressguard to measure, in a venv.")
@click.option(
    "--workers", type=click.IntRange(1), help="Of the guard, nginx and Squid.  [default: one a core]"
)
@click.option("--release", type=_PROGRAM, help=f"Release {builds.RELEASE}.  [default: from git history]")
@click.option("--with-release", is_flag=True, help="Add the release to the compared rows.")
@click.option("--peer", multiple=True, metavar="NAME=PORT", help="Add a proxy on 127.0.0.1. Needs --start.")
@click.option(
    "--start", multiple=True, metavar="NAME=COMMAND", help="The shell command that runs that proxy."
)
@click.option("--docs", is_flag=True, help="Write these rows' figures to the docs and the README.")
def main(
    row_names: str | None,
    only: str | None,
    rounds: int,
    seconds: float,
    guard: Path,
    workers: int | None,
    release: Path | None,
    with_release: bool,
    peer: Sequence[str],
    start: Sequence[str],
    docs: bool,
) -> None:
    """Measure egressguard and its peers in a sealed network."""
    if docs and only:
        raise click.UsageError("--docs needs every peer, since the page shows them all")
    keys = _some_of(ROWS, row_names, "--rows")
    names = _some_of(list(_PEERS), only and f"{only},egressguard", "--only")
    chosen = [*(_PEERS[name] for name in names), *_other_proxies(peer, start)]
    if with_release or "run" in keys:
        # On the same Python as the guard, since builds of it differ in speed.
        release = (release or builds.installed_release(guard.absolute().with_name("python"))).absolute()
    if with_release:
        chosen.insert(names.index("egressguard") + 1, proxies.release(release))
    nginx.install()
    build = _build(guard, workers)
    figures = Figures(report.setting(build, (proxy.name for proxy in chosen), rounds, seconds))
    kept = _figures_to_keep(figures.setting, keys) if docs else None
    if (load := os.getloadavg()[0]) > 1:
        click.echo(f"The machine is busy (load {load:.1f}), so the figures will be noisy.", err=True)

    began, name = time.monotonic(), f".cache/bench/{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.jsonl"
    click.echo(f"Every sample goes to {name}", err=True)
    with open_stage(build) as stage:
        for key, rows in _measure(stage, keys, Plan(chosen, rounds, seconds, release)):
            figures.groups[key] = rows
            figures.save(ROOT / name)
            # A row that cannot run then loses none of those before it.
            if docs:
                figures.over(kept, ROWS).save(PUBLISHED)
            click.echo(f"{time.monotonic() - began:4.0f} s  {key}", err=True)

    rows = figures.rows
    tables = (report.comparison(rows), report.cautions(rows), report.ratios(rows), report.targets(rows))
    click.echo("\n\n".join(filter(None, (figures.setting, *tables))))
    if docs:
        _publish(figures.over(kept, ROWS))
    sys.exit(any(row.verdict(target).startswith("missed") for row in rows for target in row.targets))


if __name__ == "__main__":
    try:
        main(prog_name="python -m bench")
    except CannotRun as error:
        click.echo(f"bench: {error}", err=True)
        sys.exit(2)
