"""What several commands share: flag types, common flags and exit statuses."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from egressguard.config.places import last_policy
from egressguard.core.policy.problems import BadValue, PolicyError

FAILED_CHECK = 1
BAD_INPUT = 2


class Read(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A flag whose text one of our readers turns into a value."""

    def __init__(self, name: str, read: Callable[[str], object], *, splits: bool = True) -> None:
        """Without `splits`, a variable holds one value, such as a path with spaces and commas."""
        self.name = name
        self._splits = splits
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except BadValue as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split() if self._splits else [rv]


def path_type(name: str = "FILE") -> Read:
    return Read(name, _read_path)


def _read_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _last_policy(_ctx: click.Context, _param: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
    return last_policy(paths, lambda text: click.echo(f"egressguard: {text}", err=True))


policy_option = click.option(
    "--policy",
    "policy_path",
    type=Read("FILE", _read_path, splits=False),
    multiple=True,
    callback=_last_policy,
    envvar="EGRESSGUARD_POLICY",
    help="The policy file.  [default: egressguard/policy.yaml in your config folder]",
)
state_option = click.option(
    "--state", type=path_type("DIR"), envvar="EGRESSGUARD_STATE", help="The guard's state folder."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def fail(message: str | PolicyError, status: int = BAD_INPUT) -> NoReturn:
    click.echo(str(message) if isinstance(message, PolicyError) else f"egressguard: {message}", err=True)
    sys.exit(status)
