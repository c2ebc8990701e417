"""Keeps track of the flags that settle a doubt about a source, such as --red-blue.

An answer holds for the source that it was given for, and for no other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.config.reading import Cameras
from evoscene_pipeline.plan.scan import ScanResult
from evoscene_pipeline.sources.columns import chosen_cameras
from evoscene_pipeline.sources.recording import BadInput
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Manifest
from evoscene_schemas.text import listing

REMOVED = "removed_episodes"

Answers = dict[str, dict[str, str]]  # By source, and by the flag's name.


class _Question(NamedTuple):
    source: str
    topic: str  # The name of the flag that answers it.
    text: str


def collect_answers(existing: Manifest | None, scan: ScanResult, config: BuildConfig) -> Answers:
    """Returns each source's answers, and refuses a question that was not answered for its source.

    The sources were read with the store's flags. If those were given for other sources only, the
    question is asked here.
    """
    answers: Answers = {}
    if existing:
        answers = {source.name: dict(source.answers) for source in existing.sources}

    options = config.read_options
    inherited = set(options.inherited)
    removed = config.corrections.removed_episodes
    if not removed:
        inherited.add(REMOVED)
        removed = existing.flags.removed_episodes if existing else None
    in_effect = {"instruction": options.instruction, "red_blue": options.red_blue, REMOVED: removed}

    for source, topic, text in _questions(existing, scan):
        source_answers = answers.setdefault(source, {})
        value = in_effect[topic]
        if topic in inherited and source_answers.get(topic) != value:
            flag = "--" + topic.replace("_", "-")
            raise EvoSceneError(
                f"{text.rstrip('.')}. The store's {flag} {value} was not given for {source}, so say "
                "it again if it holds there too."
            )
        source_answers[topic] = value or ""

    if existing:
        _answer_removals(existing, scan, config, answers)
        _check_one_instruction(existing, scan, config)
    if existing and not config.sources:
        _check_no_flag_needs_sources(existing, config)
    else:
        _check_swap_has_an_effect(scan, config)
    return answers


def _questions(existing: Manifest | None, scan: ScanResult) -> Iterator[_Question]:
    for source, text in scan.removal_questions.items():
        yield _Question(source, REMOVED, text)
    stored = existing.episode_by_name if existing else {}
    for name, scanned in scan.episodes.items():
        for topic, text in scanned.scan.questions.items():
            # The store has all the texts of its own episodes, and a correction chooses among them.
            if topic == "instruction" and name in stored:
                continue
            yield _Question(scanned.episode.source, topic, scanned.place.reword(text))


def _answer_removals(existing: Manifest, scan: ScanResult, config: BuildConfig, answers: Answers) -> None:
    """Records --removed-episodes for the sources that no longer have some stored episode."""
    gone = [episode for episode in existing.episodes if episode.name in scan.gone]
    removed = config.corrections.removed_episodes
    if removed:
        affected = gone
        if not config.sources:
            affected = [episode for episode in existing.episodes if episode.dropped]
        for episode in affected:
            answers[episode.source][REMOVED] = removed

    unanswered = []
    for episode in gone:
        if not episode.dropped and REMOVED not in answers[episode.source]:
            unanswered.append(episode.name)
    if unanswered:
        raise EvoSceneError(
            f"The store has {listing(unanswered)}, which its source no longer has. To leave that out "
            "of new runs, pass --removed-episodes drop. If the files were removed only to save room, "
            "pass --removed-episodes keep."
        )


def _check_one_instruction(existing: Manifest, scan: ScanResult, config: BuildConfig) -> None:
    """Refuses an answer for a new source that would undo an earlier one, as a store has one default text."""
    now = config.read_options.instruction
    before = existing.settings.instruction
    adds_episodes = any(name not in existing.episode_by_name for name in scan.episodes)
    if now == before or not adds_episodes:
        return
    for source in existing.sources:
        if "instruction" in source.answers and source.name not in scan.sources:
            raise EvoSceneError(
                f"--instruction {now} would also hold for {source.name}, whose tasks contradict each "
                f"other and were settled with --instruction {before}. If it is right there too, first "
                f"run `evoscene-pipeline build-teachers STORE --out STORE --instruction {now}`. Else "
                "use a new --out."
            )


def _check_swap_has_an_effect(scan: ScanResult, config: BuildConfig) -> None:
    options = config.read_options
    if options.red_blue != "swap" or "red_blue" in options.inherited or not scan.episodes:
        return
    if not any("red_blue" in scanned.scan.questions for scanned in scan.episodes.values()):
        raise EvoSceneError("--red-blue swap acts only on Mobile ALOHA's files, and these are none. Omit it.")


def _check_no_flag_needs_sources(existing: Manifest, config: BuildConfig) -> None:
    """Refuses the flags that ask for something else than the store has, and act only on sources."""
    options = config.read_options
    flags = []
    if options.cameras and not _has_same_cameras(existing, options.cameras):
        flags.append("--camera")
    if options.red_blue != existing.flags.red_blue:
        flags.append("--red-blue")
    if options.keep_unqualified != existing.flags.keep_unqualified:
        flags.append("--keep-unqualified")
    if any(episode.number not in config.selection for episode in existing.episodes):
        flags.append("--episodes")
    removed = config.corrections.removed_episodes
    restores_dropped = removed == "keep" and any(episode.dropped for episode in existing.episodes)
    if removed not in (None, existing.flags.removed_episodes) and not restores_dropped:
        flags.append("--removed-episodes")

    if flags:
        raise EvoSceneError(
            f"{listing(flags)} can only act while the sources are read, and this command gives only a "
            "store. Give the sources too. To read stored episodes in another way, build them into a "
            "new --out."
        )


def _has_same_cameras(existing: Manifest, cameras: Cameras) -> bool:
    for source in existing.sources:
        try:
            chosen = chosen_cameras(source.cameras.values(), cameras)
        except BadInput:  # The store has no such camera.
            return False
        if chosen != source.cameras:
            return False
    return True
