"""The lines of a batch, and where their results lie in the output. All of it is on disk, so memory stays flat."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

from text_gen.batch.lines import BadLine, CustomId, Request, quoted

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, digest TEXT, route TEXT, sequences INTEGER, prefix BLOB,
    body BLOB
);
CREATE INDEX by_prefix ON requests (prefix);
CREATE TABLE bad_lines (number INTEGER PRIMARY KEY, custom_id TEXT, code TEXT, message TEXT);
CREATE TABLE results (number INTEGER PRIMARY KEY, start INTEGER, length INTEGER);
"""


@dataclass(frozen=True)
class Extent:
    """Some bytes of the output file."""

    start: int
    length: int


class Index:
    """It has its own copy of each request, so the input may be a pipe, and may change while the job runs."""

    def __init__(self) -> None:
        # With no name, SQLite makes a temporary file that goes with the process, however that ends.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self.requests = self.bad_lines = self.results = 0

    def close(self) -> None:
        self._database.close()

    def add(self, line: Request | BadLine) -> None:
        if isinstance(line, Request) and (first := self.find(line.custom_id)):
            message = f"`custom_id` {quoted(line.custom_id)} is on line {first[0]} too. Give each request its own"
            # Without the id, so that a reader who looks it up gets the first line's answer.
            line = BadLine(line.number, None, "duplicate_custom_id", message)
        custom_id = json.dumps(line.custom_id)
        if isinstance(line, Request):
            row = (line.number, custom_id, line.digest, line.route, line.sequences, line.prefix, line.body)
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            self.requests += 1
        else:
            fault = (line.number, custom_id, line.code, line.message)
            self._database.execute("INSERT INTO bad_lines VALUES (?, ?, ?, ?)", fault)
            self.bad_lines += 1

    def find(self, custom_id: CustomId) -> tuple[int, str] | None:
        """The number and the digest of a request."""
        query = "SELECT number, digest FROM requests WHERE custom_id = ?"
        found: tuple[int, str] | None = self._database.execute(query, (json.dumps(custom_id),)).fetchone()
        return found

    def each_bad_line(self) -> Iterator[BadLine]:
        for number, custom_id, code, message in self._database.execute("SELECT * FROM bad_lines ORDER BY number"):
            # A good line keeps its id to itself.
            given = json.loads(custom_id)
            yield BadLine(number, None if self.find(given) else given, code, message)

    def each_pending(self) -> Iterator[Request]:
        """The requests that have no result, with those that begin alike next to each other."""
        query = """
            SELECT number, custom_id, route, body, sequences, prefix, digest FROM requests INDEXED BY by_prefix
            WHERE NOT EXISTS (SELECT 1 FROM results WHERE results.number = requests.number) ORDER BY prefix, number
        """
        for number, custom_id, *rest in self._database.execute(query):
            yield Request(number, json.loads(custom_id), *rest)

    def has_result(self, number: int) -> bool:
        return bool(self._database.execute("SELECT 1 FROM results WHERE number = ?", (number,)).fetchone())

    def add_result(self, number: int, extent: Extent) -> None:
        self._database.execute("INSERT INTO results VALUES (?, ?, ?)", (number, extent.start, extent.length))
        self.results += 1

    def each_result(self) -> Iterator[Extent]:
        """In the order of the input."""
        for start, length in self._database.execute("SELECT start, length FROM results ORDER BY number"):
            yield Extent(start, length)

    def pack_results(self) -> None:
        """Notes that the output now holds just the results, in the order of the input, each with a line break."""
        start = 0
        for number, length in self._database.execute("SELECT number, length FROM results ORDER BY number"):
            self._database.execute("UPDATE results SET start = ? WHERE number = ?", (start, number))
            start += length + 1
