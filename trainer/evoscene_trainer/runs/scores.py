"""Keeps each checkpoint's validation score beside its weights, and finds the best checkpoint."""

from contextlib import suppress

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record
from evoscene_trainer.runs.files import read_checked_json, write_checked_json
from evoscene_trainer.runs.folder import RunFolder

SCORE = "score.json"
CRITERION = "val/loss/act_fm"  # The one term that every method has. The others' targets move as the model learns.


class Score(Record):
    """The contents of `score.json`."""

    step: int
    loss: float
    batches: int  # Scores can be compared only if they were measured on the same steps.


def write_score(folder: RunFolder, score: Score) -> None:
    """Adds a score to its step's checkpoint."""
    write_checked_json(folder.checkpoint(score.step) / SCORE, score)


def read_scores(folder: RunFolder) -> list[Score]:
    """Reads the scores of the checkpoints that have one, oldest first."""
    scores = []
    for step in folder.saved_steps():
        with suppress(EvoSceneError):
            scores.append(read_checked_json(folder.checkpoint(step) / SCORE, Score, remedy=""))
    return scores


def best_scores(folder: RunFolder) -> list[Score]:
    """Returns the best score for each setting of `validation.batches` that the run has had, the latest setting last.

    Of two equal scores, the later is the better.
    """
    best: dict[int, Score] = {}
    for score in read_scores(folder):
        rival = best.pop(score.batches, score)
        best[score.batches] = score if score.loss <= rival.loss else rival
    return list(best.values())
