"""Where secrets are kept. A policy never holds one."""

from dataclasses import dataclass, field

from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.problems import Place
from egressguard.core.policy.text import quoted

# What the sandbox holds in a credential's place.
PLACEHOLDER = "egressguard-placeholder"
DEFAULT_TTL = 300.0
# Anything shorter turns up in honest traffic by chance.
SHORTEST = 12


@dataclass(frozen=True, slots=True)
class Source:
    """One of `from_env`, `from_file`, `from_command` and `from_aws` is set."""

    from_env: str | None = None
    from_file: str | None = None
    from_command: tuple[str, ...] | None = None
    # How long the command's output is kept, in seconds.
    ttl: float = DEFAULT_TTL
    # botocore's usual sources.
    from_aws: bool = False

    @property
    def is_slow(self) -> bool:
        """Reading it may run a program or ask a server, which only a serving guard does."""
        return self.from_aws or bool(self.from_command)

    def __str__(self) -> str:
        """For the log and the page. A command's arguments are left out, as they may hold a password."""
        if self.from_aws:
            return "the AWS keys"
        if self.from_command:
            return f"the command {quoted(self.from_command[0], 200)}"
        if self.from_file:
            return f"the file {quoted(self.from_file, 200)}"
        return f"the variable {self.from_env}"


@dataclass(frozen=True, slots=True)
class Secret:
    """A value that must not leave: an item of `secrets`, or a credential's."""

    source: Source
    place: Place = field(compare=False)
    # The hosts that it may go to.
    exceptions: tuple[Pattern, ...] = ()
    of_credential: bool = False
