"""The `egressguard` command."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

import click

from egressguard import __version__
from egressguard.config.importing import without_collection

# Each is the `command` of the module of that name, imported only when it is run.
COMMANDS = {
    "serve": "Run the guard.",
    "run": "Run a command in a jail whose only way out is the guard.",
    "login": "Sign in to an agent once, for every project.",
    "addon": "Print the path of the script that makes mitmproxy the guard.",
    "changes": "Review a run's work, and apply it, put it on a branch or drop it.",
    "init": "Write a first policy, or convert another tool's list.",
    "check": "Validate a policy, and explain what it decides for URLs.",
    "allow": "Add a host to the policy, for good or for a while.",
    "asks": "List the requests that wait for an answer.",
    "approve": "Let a held request through.",
    "reject": "Refuse a held request, or take an approval back.",
    "log": "Review the decision log.",
    "learn": "Print the entries that the log suggests.",
    "evidence": "Write a signed archive for an auditor, or check one.",
    "token": "Make a key pair, or a signed token for a sandbox.",
    "env": "Print the variables that a sandbox needs.",
    "relay": "Pass a loopback port, or ssh, to the guard.",
    "verify": "From inside a sandbox: check the ways out.",
    "why": "From inside a sandbox: list recent refusals.",
}
_AGENTS = "Run that agent in a jail. The name of your own profile works too."
# setup.py makes this library.
_COMPILED = find_spec("egressguard.hot_path__mypyc") is not None


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        with without_collection():
            command: click.Command = import_module(f"egressguard.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS:
            # Imported only here, since no other command needs the jail's code.
            with without_collection():
                from egressguard.cli.run import arguments_for
                from egressguard.jail.profiles import known_profiles

            if any(path.stem == args[0] for path in known_profiles()):
                args = ["run", *arguments_for(args[0], args[1:])]
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Agents"):
            formatter.write_dl([("claude, codex, gemini, aider", _AGENTS)])
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(f"{__version__} ({'' if _COMPILED else 'not '}compiled)", prog_name="egressguard")
def egressguard() -> None:
    """An egress allowlist proxy for AI agents' sandboxes."""


def main() -> None:
    try:
        egressguard(prog_name="egressguard")
    except SystemExit as end:
        # A run has cleaned up, and buffers no output. Taking the interpreter apart would only cost time.
        if sys.argv[1:2] == ["run"] and isinstance(end.code, int):
            os._exit(end.code)
        raise
