"""The tuning database: every trial, and the winners that later compiles use.

Each statement commits by itself, so an interrupted tuner loses nothing and two can share a file.
"""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from kilnc.base.errors import DeviceError, KilnError, KilnWarning, RecordsError
from kilnc.base.target import Target, host_processor
from kilnc.compiler.cache import cache_folder, default_records
from kilnc.compiler.schedule import Definition, Schedule, lane_bytes, lower
from kilnc.runtime.gpu import device_for

FORMAT = 1

RecordsPath: TypeAlias = str | os.PathLike[str] | None

_APPLICATION = int.from_bytes(b"kiln")
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS trials (
    kernel TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL, setting TEXT NOT NULL,
    schedule TEXT NOT NULL, choices TEXT NOT NULL, status TEXT NOT NULL, seconds REAL NOT NULL,
    relative REAL NOT NULL, detail TEXT NOT NULL,
    UNIQUE (kernel, cpu, threads, setting, schedule)
);
CREATE TABLE IF NOT EXISTS winners (
    kernel TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL, schedule TEXT NOT NULL,
    relative REAL NOT NULL,
    PRIMARY KEY (cpu, threads, kernel)
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# SQLite before 3.35 needs the columns that conflict to be named.
_REPLACE_WINNER = """(cpu, threads, kernel)
DO UPDATE SET schedule = excluded.schedule, relative = excluded.relative"""


@dataclass(frozen=True)
class Trial:
    kernel: str
    cpu: str
    threads: int
    setting: str  # The sizes that it ran at, and the schedule that it was compared with.
    schedule: str
    choices: str
    status: str  # ok, wrong, crashed, timeout, or failed: it could not be built or run.
    seconds: float
    relative: float  # Over the time of the untuned kernel, measured interleaved.
    detail: str


@dataclass(frozen=True)
class Winner:
    kernel: str  # A kernel's tuning key, or a graph choice's.
    cpu: str
    threads: int
    schedule: str  # As JSON. For a graph choice, the option.
    relative: float


Row = TypeVar("Row", Trial, Winner)
TABLES: dict[type, str] = {Trial: "trials", Winner: "winners"}


def kernel_key(definition: Definition | str) -> str:
    return hashlib.sha256(str(definition).encode()).hexdigest()[:32]


def processor_for(target: Target) -> str:
    """The processor that would run `target`'s code here. Timings are recorded under its name."""
    if not target.gpu or target.gpu.is_emulated:
        return host_processor()
    try:
        return device_for(target).name
    except DeviceError:
        return "no GPU"


def cpu_key(target: Target) -> str:
    return f"{target.name} on {processor_for(target)}"


class Records:
    def __init__(self, path: RecordsPath = None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise RecordsError(f"The records must be a path, not {type(path).__name__}.")
        self.path = default_records() if path is None else Path(path).expanduser()

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_SECONDS)
            with closing(connection) as database, database:
                yield database
        except (sqlite3.Error, OSError, ValueError) as error:
            raise RecordsError(
                f"Cannot use the tuning records {self.path}: {error}. The file is left as it is."
            ) from None

    def _has_schema(self, database: sqlite3.Connection) -> bool:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application or tables) and application != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if version > FORMAT:
            raise sqlite3.DatabaseError(f"it has format {version}. Upgrade kilnc to read that")
        return bool(application)

    def prepare(self) -> None:
        """Make the file if there is none. A damaged one is refused before it is written to."""
        if self.path.parent == cache_folder():
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._opened() as database:
            (verdict, *_) = database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError("it is damaged")
            self._has_schema(database)
            database.executescript(_SCHEMA)

    def read(self, kind: type[Row], **equal: str | int) -> list[Row]:
        if not self.path.exists():
            raise RecordsError(f"The tuning records {self.path} do not exist. Check the path.")
        names = ", ".join(column.name for column in fields(kind))
        where = " AND ".join(["true", *(f"{name} = ?" for name in equal)])
        query = f"SELECT {names} FROM {TABLES[kind]} WHERE {where} ORDER BY rowid"
        with self._opened() as database:
            rows = database.execute(query, [*equal.values()]) if self._has_schema(database) else []
            return [kind(*row) for row in rows]

    def add(self, rows: Iterable[Trial | Winner], displace: bool = False) -> int:
        """Adds atomically, and counts the new rows. The faster winner stays, unless `displace`."""
        with self._opened() as database:
            for row in rows:
                values, conflict = astuple(row), "DO NOTHING"
                if isinstance(row, Winner):
                    conflict = _REPLACE_WINNER
                    conflict += "" if displace else " WHERE excluded.relative < relative"
                marks = ", ".join("?" * len(values))
                insert = f"INSERT INTO {TABLES[type(row)]} VALUES ({marks})"
                database.execute(f"{insert} ON CONFLICT {conflict}", values)
            return database.total_changes

    def remove_winners(self, kernels: Iterable[str], cpu: str, threads: int) -> None:
        with self._opened() as database:
            database.executemany(
                "DELETE FROM winners WHERE kernel = ? AND cpu = ? AND threads = ?",
                [(kernel, cpu, threads) for kernel in kernels],
            )


@dataclass(frozen=True)
class Winners:
    """What tuning has decided for one CPU and number of threads, as JSON by key."""

    by_key: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def stored(path: RecordsPath, target: Target) -> Winners:
        """Records that the user named must be readable. The default ones need not be."""
        records = Records(path)
        try:
            if path is None and not os.path.exists(records.path):  # noqa: PTH110
                return UNTUNED
            rows = records.read(Winner, cpu=cpu_key(target), threads=target.threads)
        except RecordsError as error:
            if path is not None:
                raise
            warnings.warn(f"{error} Compiling without them.", KilnWarning, stacklevel=2)
            return UNTUNED
        return Winners({row.kernel: row.schedule for row in rows})

    def graph_choice(self, name: str, options: Iterable[Any]) -> Any:
        """The option that tuning chose for the graph choice called `name`, or None."""
        chosen = self.by_key.get(kernel_key(name))
        return next((option for option in options if json.dumps(option) == chosen), None)

    def schedule(self, definition: Definition, target: Target) -> Schedule | None:
        if not self.by_key or (text := self.by_key.get(kernel_key(definition))) is None:
            return None
        try:
            chosen = Schedule.given(json.loads(text), definition.sizes)
            lower(definition, chosen, target.vector_bytes // lane_bytes(definition))
        except (KilnError, ValueError) as error:
            warnings.warn(f"Ignoring a tuning record. {error}", KilnWarning, stacklevel=2)
            return None
        return chosen


UNTUNED = Winners()
