"""`make fuzz`. What it learns is kept in .cache/fuzz, so each run goes on from the last."""

import re
import subprocess
import sys
from pathlib import Path

import click

from tests.fuzz.catalogue import TARGETS

ROOT = Path(__file__).parents[2]
# An input that takes longer than this is a finding too.
_SLOWEST_SECONDS = 5


def _prepare(name):
    folder, target = ROOT / ".cache" / "fuzz" / name, TARGETS[name]
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word[:64]) for word in (b"\0", *target.words))
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words))
    return folder


def _fuzz(name, seconds):
    """Returns whether the target held."""
    folder = _prepare(name)
    flags = {
        "max_total_time": seconds,
        "timeout": _SLOWEST_SECONDS,
        "max_len": TARGETS[name].longest,
        "len_control": 0,
        "dict": folder / "words",
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    command = [sys.executable, "-m", "tests.fuzz.worker", name, folder / "corpus"]
    command += [f"-{flag}={value}" for flag, value in flags.items()]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = result.stdout.decode(errors="replace")
    (folder / "output.txt").write_text(output)

    executions = re.search(r"number_of_executed_units: (\d+)", output)
    verdict = "FAILED" if result.returncode else "no finding"
    click.echo(f"{name:13} {int(executions[1]) if executions else 0:>10,} executions  {verdict}")
    if result.returncode:
        cause = re.search(r"=== Uncaught Python exception: ===(.*?)==\d+==", output, re.DOTALL)
        click.echo(cause[1] if cause else output[-2000:])
        if saved := re.search(r"Test unit written to (.*)", output):
            click.echo(f"Fix it, and add to test_findings.py: {Path(saved[1]).read_bytes()!r}\n")
    return not result.returncode


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", type=click.IntRange(1), default=30, help="For each target.")
def main(targets, seconds):
    """Fuzz the readers of untrusted bytes, or only those named."""
    held = [_fuzz(name, seconds) for name in targets or TARGETS]
    sys.exit(not all(held))


if __name__ == "__main__":
    main(prog_name="python -m tests.fuzz")
