"""The store as an SQLite file, for the guards of one machine."""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from egressguard.limits.store.claims import TIMEOUT_SECONDS, Answer, Answers, Claim, StoreError, settle

_APPLICATION_ID = int.from_bytes(b"egrd")
_VERSION = 1
_LAYOUT = (
    # Each row is one guard's ledger. `spent` is a JSON list of [time, amount].
    "CREATE TABLE accounts (budget TEXT, guard TEXT, spent TEXT, expires INT, PRIMARY KEY (budget, guard))",
    "CREATE INDEX by_expiry ON accounts (expires)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)


class SqliteStore:
    def __init__(self, path: Path) -> None:
        """Raises StoreError."""
        self._path = path
        self._guard = os.urandom(8).hex()
        try:
            # An agent may have left the link, to have a file made where it chose.
            if path.is_symlink() and not (path.exists() and path.stat().st_size):
                raise StoreError(f"it is a link to {path.readlink()}, which is no store yet. Name that")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                path, timeout=TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._prepare()
            self._file = path.stat()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(str(error)) from None

    def _prepare(self) -> None:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _LAYOUT:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise StoreError("it is another program's database")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) != _VERSION:
                raise StoreError(f"it is of version {version}, and this release reads version {_VERSION}")
        db.execute("PRAGMA synchronous = NORMAL")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # This statement does not wait for its lock, which a guard that starts with us may hold.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def settle(self, claims: Sequence[Claim], worker: str | None = None) -> Answers:
        """A supervisor names the `worker` whose claims these are."""
        try:
            # A guard that started later would count in the new file, and both would allow the whole limit.
            if not os.path.samestat(self._file, self._path.stat()):
                raise StoreError("its file was replaced; restart the guard")
            with self._db as db:
                db.execute("BEGIN IMMEDIATE")
                now = int(time.time() * 1000)
                db.execute("DELETE FROM accounts WHERE expires <= ?", (now,))
                return Answers(0, True, [self._settle(claim, worker or self._guard, now) for claim in claims])
        except (OSError, sqlite3.Error) as error:
            raise StoreError(str(error)) from None

    def _settle(self, claim: Claim, guard: str, now: int) -> Answer:
        row = (claim.key, guard)
        ledgers = self._db.execute("SELECT spent FROM accounts WHERE budget = ? AND guard != ?", row)
        own, answer = settle(claim, [each for (spent,) in ledgers for each in json.loads(spent)], now)
        if own:
            ledger = (*row, json.dumps(own), own[-1][0] + claim.window)
            self._db.execute("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?)", ledger)
        else:
            self._db.execute("DELETE FROM accounts WHERE budget = ? AND guard = ?", row)
        return answer

    def close(self) -> None:
        self._db.close()
