"""What a supervisor passes to the code that replaces it at a restart. Each `fd` stays open across the exec.

A change here needs a new VERSION in messages.py.
"""

from egressguard.limits.store.memory import Ledgers
from egressguard.serve.encoding import Message
from egressguard.serve.messages import ApplyAnswer, Tally
from egressguard.serve.reload import PolicyText


class SavedListener(Message, frozen=True):
    fd: int
    # The inode of a Unix socket's file, so that the guard removes only its own file when it stops.
    inode: int


class SavedAskSocket(Message, frozen=True):
    fd: int
    path: str


class SavedLink(Message, frozen=True):
    fd: int
    unread: bytes
    unsent: bytes


class SavedWorker(Message, frozen=True):
    pid: int
    row: int
    link: SavedLink


class Trial(Message, frozen=True):
    """Asks the new code only to show that it can start with this policy."""

    policy: PolicyText


class SavedSupervisor(Message, frozen=True):
    policy: PolicyText
    policy_sha256: str
    shared_line_fd: int
    table_fd: int
    admin_fd: int | None
    ask_socket: SavedAskSocket | None
    listeners: list[SavedListener]
    workers: list[SavedWorker]
    page_token: str | None
    budgets: Ledgers
    approvals: list[ApplyAnswer]
    tally: Tally

    def descriptors(self) -> list[int]:
        optional = [self.admin_fd, self.ask_socket.fd if self.ask_socket else None]
        return [
            self.shared_line_fd,
            self.table_fd,
            *(fd for fd in optional if fd is not None),
            *(listener.fd for listener in self.listeners),
            *(worker.link.fd for worker in self.workers),
        ]
