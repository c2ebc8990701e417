"""Every text of a LeRobot episode: its task, the texts behind other indices, and timed annotations."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.text_tables import TextTable
from evoscene_pipeline.sources.media.json_files import as_number
from evoscene_pipeline.sources.recording import BadInput, Recording, is_blank, task_from_name
from evoscene_schemas.format.members import PHRASING_SEPARATOR
from evoscene_schemas.format.robot import words

LISTED, IN_ROWS = "episode_task", "row_task"  # The other two places where a task can be stated.
TIMED = "language_persistent"

Texts = dict[str, Sequence[str]]


def annotations(
    meta: Meta, table: pa.Table, signals: dict[str, np.ndarray], seconds: Float[np.ndarray, " rows"]
) -> tuple[Texts, dict[str, str]]:
    """The texts behind indices and times, and why any other of them cannot be used."""
    entries = table[TIMED][0].as_py() if TIMED in table.column_names else None
    timed, faults = _timed_texts(entries if isinstance(entries, list) else [], seconds)
    numbers = {key: values[:, 0] for key, values in signals.items() if values.shape[1] == 1}
    found, origins = Texts(), dict[str, Path]()
    for name, texts, field, columns in _lookups(meta, numbers):
        try:
            column = texts.look_up(field, {index: numbers[key] for index, key in columns.items()})
        except BadInput as problem:
            faults[name] = str(problem)
            continue
        if any(column):
            first = origins.setdefault(name, texts.path)
            if found.setdefault(name, column) != column:
                faults[name] = f"{first} and {texts.path} give other texts for {name}. Remove one"
    return {name: column for name, column in (timed | found).items() if name not in faults}, faults


def _lookups(meta: Meta, present: Collection[str]) -> Iterator[tuple[str, TextTable, str, dict[str, str]]]:
    """The name of each text, with its table, its field there, and the columns that point into the table."""
    served = set()
    for table in meta.text_tables:
        if columns := table.columns(present):
            served.add(subject := next(iter(columns.values())))
            yield from ((name, table, field, columns) for name, field in table.named_fields(subject))
    for key in present:
        if (key.startswith("annotation.") or key.endswith("_task_index")) and key not in served:
            yield from ((key, meta.task_table, field, {"task_index": key}) for field in meta.task_table.fields)


def _timed_texts(entries: Sequence[Any], seconds: Float[np.ndarray, " rows"]) -> tuple[Texts, dict[str, str]]:
    """Each annotation holds until the next of its style. Those of `task_aug` are wordings of the whole task."""
    by_style, faults = defaultdict(list), {}
    for entry in entries:
        match entry:
            case {"style": str(style), "content": str(content)} if style and content:
                try:
                    start = as_number(entry.get("timestamp")) or 0
                    by_style[style].append((start, content))
                except ValueError as error:
                    faults[style] = f"a timestamp of {style} in {TIMED} is faulty: {error}. Give it in seconds"
    found = Texts()
    for style, timed in by_style.items():
        starts, texts = zip(*sorted(timed, key=itemgetter(0)), strict=True)
        if style == "task_aug":
            found[style] = [PHRASING_SEPARATOR.join(texts)] * len(seconds)
        else:
            begun = np.array(starts, np.float32).searchsorted(seconds.astype(np.float32), side="right")
            found[style] = [texts[count - 1] if count else "" for count in begun]
    return found, faults


def with_task(meta: Meta, listed: Sequence[str], recording: Recording) -> Recording:
    """Takes each row's task from its `task_index`, and checks that against the episode's `listed` tasks."""
    rows, length = recording.rows, len(recording.rows.usable)
    listed = [text for text in listed if not is_blank(text)]
    stated = {IN_ROWS: rows.texts["task"]} if "task" in rows.texts else {}
    if "task_index" in rows.signals and meta.tasks:
        numbers = rows.signals["task_index"][:, 0].tolist()
        by_number = {number: _task(meta, number, listed, recording) for number in set(numbers)}
        task: Sequence[str] = [by_number[number] for number in numbers]
    elif "task_index" in rows.signals and not (stated or listed):
        raise BadInput(f"{meta.tasks_file} is missing or empty")
    else:
        task = stated.pop(IN_ROWS, (listed or [""])[:1] * length)

    doubts, ours = dict(recording.doubts), {_wording(text) for text in set(task) if not is_blank(text)}
    for key, others in (*stated.items(), (LISTED, listed)):
        theirs = [text for text in dict.fromkeys(others) if not is_blank(text)]
        if _differ(ours, theirs):
            where = "the list of episodes" if key == LISTED else "its task column"
            doubts["instruction"] = (
                f"{recording.file} has the task {task[0]!r}, but {where} says {theirs[0]!r}. Say which is right, with "
                f"--instruction task or --instruction {key}"
            )

    notes = recording.notes
    if any(map(is_blank, set(task))):
        stand_in = next((text for text in (*task, *listed) if not is_blank(text)), task_from_name(meta.name))
        task = [stand_in if is_blank(text) else text for text in task]
        notes += (f"rows with no instruction are given {stand_in!r}",)
    texts = rows.texts | {"task": task} | stated | {LISTED: listed[:1] * length if _differ(ours, listed) else task}
    return replace(recording, rows=replace(rows, texts=texts), doubts=doubts, notes=notes)


def _differ(ours: set[tuple[str, ...]], theirs: Sequence[str]) -> bool:
    """Whether two statements of an episode's tasks have nothing in common, case and punctuation aside."""
    return bool(ours and theirs) and ours.isdisjoint(map(_wording, theirs))


def _wording(text: str) -> tuple[str, ...]:
    return words(normalize("NFKC", text))  # Systems differ in how they spell an accent.


def _task(meta: Meta, number: int, listed: Sequence[str], recording: Recording) -> str:
    if rivals := meta.rival_tasks.get(number):
        if len(own := [text for text in rivals if text in listed]) != 1:
            raise BadInput(f"{meta.tasks_file} gives task_index {number:g} several texts. Number them apart: {rivals}")
        return own[0]
    if number not in meta.tasks and len(listed) != 1:
        raise BadInput(f"{recording.file} has task_index {number:g}, which the dataset's tasks do not list")
    return meta.tasks[number] if number in meta.tasks else listed[0]
