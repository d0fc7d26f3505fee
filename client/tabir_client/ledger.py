"""The ledger: every release that this site's records have been part of, in SQLite."""

import math
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from tabir_client.sides import Sides
from tabir_core.errors import InputError, RunError
from tabir_core.privacy.accounting import Event
from tabir_core.storage import replacing

FORMAT = 3
FILE = "ledger.sqlite"
# The folder, within a site's, for the ledger of its held-out records.
HELD_OUT = "held-out"
# How long to wait for another program that has the ledger open, such as a backup.
BUSY_SECONDS = 60.0

_SIDES = """
CREATE TABLE sides (
    job TEXT NOT NULL, training TEXT NOT NULL, held_out TEXT NOT NULL, PRIMARY KEY (job, training, held_out)
);
"""
_TABLES = f"""{_SIDES}
CREATE TABLE site (id TEXT NOT NULL, public_rows INTEGER, max_epsilon REAL, unit TEXT);
CREATE TABLE jobs (
    digest TEXT PRIMARY KEY, mode TEXT NOT NULL, epsilon REAL NOT NULL, delta REAL NOT NULL,
    public_rows INTEGER NOT NULL, assumption TEXT,
    noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL,
    mechanism TEXT NOT NULL DEFAULT 'gaussian'
);
CREATE TABLE releases (
    id TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs, steps INTEGER NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
"""
# From each format to the next.
_MIGRATIONS = {
    1: """ALTER TABLE site ADD COLUMN unit TEXT;
          UPDATE site SET unit = 'row' WHERE public_rows IS NOT NULL;
          ALTER TABLE jobs ADD COLUMN mechanism TEXT NOT NULL DEFAULT 'gaussian';""",
    2: _SIDES,
}
# By SQLite's primary result code. An older copy knows of less spending, so only damage calls for one.
_FIXES = {
    sqlite3.SQLITE_BUSY: "Close the other program that has it open, then start again.",
    sqlite3.SQLITE_FULL: "Free some space, then start again.",
    sqlite3.SQLITE_IOERR: "Free some space or mend the disk, then start again.",
    sqlite3.SQLITE_READONLY: "See that this user may write it and its folder.",
    sqlite3.SQLITE_CANTOPEN: "See that it is still there, and that this user may write it and its folder.",
}


@dataclass(frozen=True)
class Account:
    """One job's terms at this site. With DP off, epsilon is infinite and the noise is zero."""

    digest: str
    mode: str
    epsilon: float
    delta: float
    public_rows: int
    # Whom the guarantee trusts, if anyone.
    assumption: str | None
    plan: Event


@dataclass(frozen=True)
class Spending:
    account: Account
    steps: int

    @property
    def event(self) -> Event:
        return replace(self.account.plan, steps=self.steps)


@dataclass(frozen=True)
class Cap:
    """The most that all jobs together may spend."""

    epsilon: float
    delta: float


class Ledger:
    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self._path = folder / FILE
        is_new = not self._path.exists()
        if is_new and not create:
            raise InputError(f"{folder} holds no ledger. Give a site's --state folder, or RUN/sites/NAME.")
        if is_new:
            # Made aside, so that an empty file in its place can only be a damaged ledger.
            with replacing(self._path, mode=0o600) as partial, self._transaction(partial) as database:
                database.executescript(f"{_TABLES} PRAGMA user_version = {FORMAT};")
                database.execute("INSERT INTO site (id) VALUES (?)", [secrets.token_hex(16)])
        with self._transaction() as database:
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise InputError(f"{self._path} was written by a newer Tabir. Upgrade to open it.")
            if database.execute("PRAGMA quick_check").fetchone()[0] != "ok":
                raise sqlite3.DatabaseError("its pages are inconsistent")
            self.id: str = database.execute("SELECT id FROM site").fetchone()[0]
            if found < FORMAT and create:  # a reader may have no right to write
                steps = "".join(step for start, step in _MIGRATIONS.items() if start >= found)
                database.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")

    def public_rows(self, default: int, given: int | None, unit: str = "row") -> int:
        """The count first made public. One that followed the records from day to day would be a release."""
        with self._transaction() as database:
            if (before := database.execute("SELECT unit FROM site").fetchone()[0]) not in (None, unit):
                if database.execute("SELECT 1 FROM releases").fetchone():
                    raise InputError(
                        f"{self._path} counts privacy for each {before}, and this job for each {unit}. The two do not "
                        "add up to one guarantee, so give privacy.unit as the earlier jobs did."
                    )
                database.execute("UPDATE site SET public_rows = NULL")
            database.execute("UPDATE site SET unit = ?", [unit])
            database.execute("UPDATE site SET public_rows = coalesce(?, public_rows, ?)", [given, default])
            return int(database.execute("SELECT public_rows FROM site").fetchone()[0])

    def open_account(self, account: Account) -> None:
        """An account's terms are final from its first release."""
        with self._transaction() as database:
            database.execute(
                "DELETE FROM jobs WHERE digest = ? AND digest NOT IN (SELECT job FROM releases)", [account.digest]
            )
            database.execute(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [*astuple(account)[:-1], *astuple(account.plan)],
            )

    def has(self, release: str) -> bool:
        with self._transaction() as database:
            return database.execute("SELECT 1 FROM releases WHERE id = ?", [release]).fetchone() is not None

    def charge(self, digest: str, release: str, steps: int) -> None:
        """On disk when it returns."""
        with self._transaction() as database:
            database.execute("INSERT INTO releases (id, job, steps) VALUES (?, ?, ?)", [release, digest, steps])

    def spending(self) -> list[Spending]:
        """The jobs that have made releases, oldest first."""
        query = """SELECT jobs.*, sum(releases.steps) FROM jobs JOIN releases ON job = digest
                   GROUP BY digest ORDER BY min(releases.rowid)"""
        with self._transaction() as database:
            rows = database.execute(query).fetchall()
        return [Spending(Account(*row[:6], Event(*row[6:-1])), row[-1]) for row in rows]  # type: ignore[call-arg]

    def note_sides(self, digest: str, sides: Sides) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO sides VALUES (?, ?, ?)", [digest, *sides])

    def sides(self, digest: str) -> list[Sides]:
        """Each division of the site's records under which the job has read them."""
        with self._transaction() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] < 3:
                return []
            rows = database.execute("SELECT training, held_out FROM sides WHERE job = ?", [digest])
            return [Sides(*row) for row in rows]

    def set_max_epsilon(self, epsilon: float) -> None:
        with self._transaction() as database:
            database.execute("UPDATE site SET max_epsilon = ?", [epsilon])

    def cap(self, accounts: list[Account]) -> Cap:
        """The first of these jobs sets it, until the operator sets another epsilon."""
        with self._transaction() as database:
            (chosen,) = database.execute("SELECT max_epsilon FROM site").fetchone()
        first = accounts[0].epsilon if accounts else math.inf
        return Cap(first if chosen is None else chosen, next((a.delta for a in accounts if a.delta), 0.0))

    @contextmanager
    def _transaction(self, path: Path | None = None) -> Iterator[sqlite3.Connection]:
        # Opened each time: a simulation has more sites than a process has descriptors.
        address = path.resolve().as_uri() if path else f"{self._path.resolve().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, timeout=BUSY_SECONDS, uri=True)) as database, database:
                database.execute("PRAGMA synchronous = EXTRA")  # FULL does not sync the journal's removal
                database.execute("PRAGMA fullfsync = ON")  # or on macOS a sync stops at the drive's cache
                yield database
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            fix = _FIXES.get(code, "Restore it: a new ledger forgets what was spent.")
            raise RunError(f"Cannot use the privacy ledger {self._path}: {error}. {fix}") from error
