"""The run's own records in the decision log."""

from contextlib import suppress
from pathlib import Path

# The log's writer imports this late. Importing it here loads it while the jail is being built.
import egressguard.log.keys  # noqa: F401
from egressguard.jail import NEVER_ROTATED
from egressguard.log.record import Record, event_record
from egressguard.log.writer import DecisionLog


def add_record(log: Path, state: Path, name: str, record: Record) -> None:
    with suppress(OSError):
        if log.is_file():
            writer = DecisionLog(log, NEVER_ROTATED, None, state, name)
            writer.write(record)
            writer.close()


def record_run(log: Path, state: Path, name: str, program: str, work: Path, status: int) -> None:
    """The command's arguments are left out, because they may hold a prompt or a secret."""
    add_record(log, state, name, event_record("run", program=program, folder=str(work), exit_status=status))
