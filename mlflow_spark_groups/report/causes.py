"""Errors by cause. Messages that differ only in numbers have one cause."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.report.text import LONGEST_ERROR, clipped, encoded

EXAMPLES = 5
BATCH = 10_000  # messages that are split into pieces at once
_NUMBER = r"-?\b(?:0x[0-9a-f]+|[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)\b"
_MARK = "\x1f"  # stands for a number; training has turned this character into a space


class Cause(NamedTuple):
    groups: int
    message: str  # with "#" for each number that differs among the groups
    examples: np.ndarray  # positions in the table
    errors: list[str]  # the examples' own messages
    traceback: str | None  # of the first example


def _classify(errors: pa.ChunkedArray, among: np.ndarray) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct messages, each message's cause, and each row's message."""
    texts, codes = encoded(errors, among)
    messages = pc.replace_substring(clipped(texts.fill_null(""), LONGEST_ERROR), _MARK, " ")
    causes = pc.replace_substring_regex(messages, _NUMBER, _MARK).dictionary_encode()
    return messages, causes.indices.to_numpy(), codes


def commonest_causes(table: pa.Table, among: np.ndarray, count: int) -> list[Cause]:
    if not (positions := np.flatnonzero(among)).size:
        return []
    messages, cause_of_message, message_of_row = _classify(table["error"], among)
    cause_of_row, found = cause_of_message[message_of_row], []
    for cause in np.argsort(-np.bincount(cause_of_row), kind="stable")[:count]:
        rows = np.flatnonzero(cause_of_row == cause)
        examples = positions[rows[:EXAMPLES]]
        traceback = table["traceback"][examples[0]].as_py() if "traceback" in table.column_names else None
        errors = messages.take(message_of_row[rows[:EXAMPLES]]).to_pylist()
        shared = _shared_text(messages.filter(cause_of_message == cause))
        found.append(Cause(len(rows), shared, examples, errors, traceback and traceback[-LONGEST_ERROR:]))
    return found


def _shared_text(messages: pa.Array) -> str:
    """What the messages of one cause have in common, so that no group's numbers are given as another's."""

    def pieces(texts: pa.Array) -> pa.Array:
        return pc.split_pattern(
            pc.replace_substring_regex(texts, _NUMBER, rf"{_MARK}\0{_MARK}"), _MARK
        ).values

    first = pieces(messages[:1])
    is_shared = np.ones(len(first), bool)
    for start in range(1, len(messages), BATCH):
        batch = messages[start : start + BATCH]
        same = pc.equal(pieces(batch), first.take(np.tile(np.arange(len(first)), len(batch))))
        is_shared &= np.asarray(same).reshape(len(batch), -1).all(axis=0)
    return "".join(pc.if_else(is_shared, first, "#").to_pylist())


def in_turns(table: pa.Table, among: np.ndarray) -> np.ndarray:
    """Positions of some rows: one of each cause, then a second, and so on. A cut list so keeps the rare causes."""
    if not (positions := np.flatnonzero(among)).size:
        return positions
    _, cause_of_message, message_of_row = _classify(table["error"], among)
    causes = cause_of_message[message_of_row]
    sizes = np.bincount(causes)
    turns = np.arange(len(causes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return positions[np.argsort(causes, kind="stable")[np.argsort(turns, kind="stable")]]
