"""Settles the task of each row of a LeRobot episode.

A dataset can state the task in three places: behind each row's `task_index`, in a `task` column, and
in the list of episodes. The first of these that exists is used. If another contradicts it, the user
has to choose with `--instruction`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import BadInput, Recording, is_blank, task_from_name
from evoscene_schemas.format.robot import words

# What `--instruction` calls the task in the `task` column, and the one in the list of episodes.
ROW_TASK = "row_task"
EPISODE_TASK = "episode_task"


def with_task(meta: Meta, listed_tasks: Sequence[str], recording: Recording) -> Recording:
    """Adds the text column "task", and a doubt if the dataset also states another task."""
    listed_tasks = [text for text in listed_tasks if not is_blank(text)]
    task, unused_column = _choose_task(meta, listed_tasks, recording)
    wordings = _wordings(task)

    doubts = dict(recording.doubts)
    if unused_column is not None and _disagree(wordings, _wordings(unused_column)):
        doubts["instruction"] = _question(recording.file, task, unused_column, "its task column", ROW_TASK)
    list_disagrees = _disagree(wordings, _wordings(listed_tasks))
    if list_disagrees:
        doubts["instruction"] = _question(recording.file, task, listed_tasks, "the list of episodes", EPISODE_TASK)

    notes = recording.notes
    if any(is_blank(text) for text in set(task)):
        stand_in = _first_text([*task, *listed_tasks]) or task_from_name(meta.name)
        task = [stand_in if is_blank(text) else text for text in task]
        notes += (f"rows with no instruction are given {stand_in!r}",)

    texts = dict(recording.rows.texts)
    texts["task"] = task
    if unused_column is not None:
        texts[ROW_TASK] = unused_column
    texts[EPISODE_TASK] = [listed_tasks[0]] * len(task) if list_disagrees else task
    return replace(recording, rows=replace(recording.rows, texts=texts), doubts=doubts, notes=notes)


def _choose_task(
    meta: Meta, listed_tasks: Sequence[str], recording: Recording
) -> tuple[Sequence[str], Sequence[str] | None]:
    """Returns the task of each row, and the `task` column if there is one and it was not chosen."""
    rows = recording.rows
    task_column = rows.texts.get("task")
    has_task_index = "task_index" in rows.signals
    if has_task_index and meta.tasks:
        numbers = rows.signals["task_index"][:, 0].tolist()
        texts = {number: _look_up_task(meta, number, listed_tasks, recording.file) for number in set(numbers)}
        return [texts[number] for number in numbers], task_column
    if task_column is not None:
        return task_column, None
    if has_task_index and not listed_tasks:
        raise BadInput(f"{meta.tasks_file} is missing or empty")
    text = listed_tasks[0] if listed_tasks else ""
    return [text] * len(rows.usable), None


def _look_up_task(meta: Meta, number: int, listed_tasks: Sequence[str], data_file: Path) -> str:
    """Where the table of tasks has several texts for the number or none, the list of episodes may settle it."""
    if number in meta.ambiguous_tasks:
        candidates = meta.ambiguous_tasks[number]
        confirmed = [text for text in candidates if text in listed_tasks]
        if len(confirmed) != 1:
            raise BadInput(
                f"{meta.tasks_file} gives task_index {number:g} several texts. Number them apart: {candidates}"
            )
        return confirmed[0]
    if number in meta.tasks:
        return meta.tasks[number]
    if len(listed_tasks) != 1:
        raise BadInput(f"{data_file} has task_index {number:g}, which the dataset's tasks do not list")
    return listed_tasks[0]


def _wordings(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Reduces each text to its words, so that case and punctuation do not count."""
    wordings = set()
    for text in set(texts):
        if not is_blank(text):
            wordings.add(words(normalize("NFKC", text)))  # Systems differ in how they spell an accent.
    return wordings


def _disagree(first: set[tuple[str, ...]], second: set[tuple[str, ...]]) -> bool:
    """Two statements of an episode's tasks disagree if both say something and they have nothing in common."""
    if not first or not second:
        return False
    return first.isdisjoint(second)


def _first_text(texts: Iterable[str]) -> str | None:
    for text in texts:
        if not is_blank(text):
            return text
    return None


def _question(data_file: Path, task: Sequence[str], other_texts: Iterable[str], where: str, name: str) -> str:
    return (
        f"{data_file} has the task {task[0]!r}, but {where} says {_first_text(other_texts)!r}. Say which is right, "
        f"with --instruction task or --instruction {name}"
    )
