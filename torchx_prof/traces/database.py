"""Read-only access to an SQLite file, with whole columns as arrays."""

from __future__ import annotations

import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

_ROWS_AT_ONCE = 1 << 16


class Database:
    def __init__(self, path: Path) -> None:
        # `immutable` takes no locks and makes no journal, so any file system will do and nothing is written.
        self._connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
        self._connection.text_factory = lambda data: data.decode(errors="replace")

    def close(self) -> None:
        self._connection.close()

    def columns_of(self, table: str) -> set[str]:
        """Empty for an absent table; nsys leaves out those without rows."""
        query = "SELECT c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        return {name for (name,) in self._connection.execute(f"{query} AND t.name = ?", (table,))}

    def rows(self, table: str, *columns: str, where: str = "1") -> list[Any]:
        """No rows if the table or one of the columns is absent."""
        if not self.columns_of(table).issuperset(columns):
            return []
        return self._connection.execute(f"SELECT {', '.join(columns)} FROM {table} WHERE {where}").fetchall()

    def integers(self, table: str, *expressions: str, where: str = "1") -> list[Column]:
        """One array per expression, none of which may be null.

        SQLite joins each column into text for numpy to parse: several times as fast as a tuple per row.
        """
        parts: list[list[Column]] = [[np.empty(0, np.int64)] for _ in expressions]
        joined = ", ".join(f"group_concat({expression})" for expression in expressions)
        query = f"SELECT count(*), {joined} FROM {table} WHERE rowid BETWEEN ? AND ? AND {where}"
        last = -1
        while self.columns_of(table) and (first := self._row_after(table, last)) is not None:
            last = min(first + _ROWS_AT_ONCE, 2**63 - 1)
            count, *texts = self._connection.execute(query, (first, last)).fetchone()
            for part, text, expression in zip(parts, texts, expressions, strict=True):
                try:
                    part.append(np.fromstring(text or "", np.int64, sep=",").reshape(count))
                except ValueError:
                    raise sqlite3.DataError(f"`{expression}` of {table} is not always an integer") from None
        return [np.concatenate(parts.pop(0)) for _ in expressions]

    def _row_after(self, table: str, row: int) -> int | None:
        return self._connection.execute(f"SELECT min(rowid) FROM {table} WHERE rowid > ?", (row,)).fetchone()[
            0
        ]
