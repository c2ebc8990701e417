"""Every text of a LeRobot episode: its task, the texts behind other indices, and timed annotations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import BadInput, Recording, is_blank, task_from_name
from evoscene_schemas.robot import words
from evoscene_schemas.rows import PHRASING_SEPARATOR

LISTED, IN_ROWS = "episode_task", "row_task"  # The other two places where a task can be stated.
TIMED = "language_persistent"


def indexed_texts(meta: Meta, signals: dict[str, np.ndarray]) -> dict[str, Sequence[str]]:
    """For each column of numbers that stand for texts, those texts. `subtask_index` gives `subtask` too."""
    found: dict[str, Sequence[str]] = {}
    for key, values in signals.items():
        points_at_tasks = key.startswith("annotation.") or key.endswith("_task_index")
        table = meta.text_tables.get(key, meta.tasks if points_at_tasks else {})
        if table and values.shape[1] == 1 and not table.keys().isdisjoint(numbers := values[:, 0].tolist()):
            found[key] = [table.get(number, "") for number in numbers]
            if key in meta.text_tables:
                found.setdefault(key.removesuffix("_index"), found[key])
    return found


def timed_texts(table: pa.Table, seconds: Float[np.ndarray, " rows"]) -> dict[str, Sequence[str]]:
    """Each annotation holds until the next of its style. Those of `task_aug` are wordings of the whole task."""
    entries = (table[TIMED][0].as_py() or []) if TIMED in table.column_names else []
    timed = [entry for entry in entries if isinstance(entry, dict) and entry.get("style") and entry.get("content")]
    timed.sort(key=lambda entry: entry.get("timestamp") or 0)
    found: dict[str, Sequence[str]] = {}
    for style in dict.fromkeys(entry["style"] for entry in timed):
        texts = [entry["content"] for entry in timed if entry["style"] == style]
        if style == "task_aug":
            found[style] = [PHRASING_SEPARATOR.join(texts)] * len(seconds)
        else:
            starts = np.float32([entry.get("timestamp") or 0 for entry in timed if entry["style"] == style])
            begun = starts.searchsorted(seconds.astype(np.float32), side="right")
            found[style] = [texts[count - 1] if count else "" for count in begun]
    return found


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

    doubts, ours = dict(recording.doubts), {words(text) for text in set(task) if not is_blank(text)}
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
    return bool(ours and theirs) and ours.isdisjoint(map(words, theirs))


def _task(meta: Meta, number: int, listed: Sequence[str], recording: Recording) -> str:
    if rivals := meta.rival_tasks.get(number):
        if len(own := [text for text in rivals if text in listed]) != 1:
            raise BadInput(f"{meta.tasks_file} gives task_index {number:g} several texts. Number them apart: {rivals}")
        return own[0]
    if number not in meta.tasks and len(listed) != 1:
        raise BadInput(f"{recording.file} has task_index {number:g}, which the dataset's tasks do not list")
    return meta.tasks[number] if number in meta.tasks else listed[0]
