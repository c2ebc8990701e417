"""Flags that settle a doubt about a source. An answer holds for the source that it was given for, and for no other."""

from collections.abc import Iterator
from contextlib import suppress

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.plan.scan import ScanResult
from evoscene_pipeline.sources.columns import chosen_cameras
from evoscene_pipeline.sources.recording import BadInput
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Manifest
from evoscene_schemas.text import listing

REMOVED = "removed_episodes"

Answers = dict[str, dict[str, str]]  # By source, and by the flag's name.


def settle(base: Manifest | None, survey: ScanResult, request: BuildConfig) -> Answers:
    """The sources were read with the store's flags, so a question that those were not given for is asked here."""
    answers = {source.name: dict(source.answers) for source in (base.sources if base else ())}
    choices, removed = request.choices, request.corrections.removed_episodes
    applied = {"instruction": choices.instruction, "red_blue": choices.red_blue}
    applied[REMOVED] = removed or (base.flags.removed_episodes if base else None)
    inherited = choices.inherited | (set() if removed else {REMOVED})
    for source, topic, question in _questions(base, survey):
        own = answers.setdefault(source, {})
        if topic in inherited and own.get(topic) != applied[topic]:
            raise EvoSceneError(
                f"{question.rstrip('.')}. The store's --{topic.replace('_', '-')} {applied[topic]} was not given for "
                f"{source}, so say it again if it holds there too."
            )
        own[topic] = applied[topic] or ""
    if base:
        _settle_removals(base, survey, request, answers)
        _check_one_instruction(base, survey, request)
    _check_all_have_an_effect(base, survey, request)
    return answers


def _questions(base: Manifest | None, survey: ScanResult) -> Iterator[tuple[str, str, str]]:
    """Each with its source and its flag's name."""
    yield from ((source, REMOVED, question) for source, question in survey.removal_questions.items())
    for name, offer in survey.offers.items():
        for topic, question in offer.scan.questions.items():
            # The store has all the texts of its own episodes, and a correction chooses among them.
            if topic != "instruction" or not base or name not in base.episode_by_name:
                yield offer.episode.source, topic, offer.place.reword(question)


def _settle_removals(base: Manifest, survey: ScanResult, request: BuildConfig, answers: Answers) -> None:
    """For stored episodes that their source no longer has."""
    removed = request.corrections.removed_episodes
    gone = [episode for episode in base.episodes if episode.name in survey.gone]
    if removed:
        for episode in gone if request.sources else (episode for episode in base.episodes if episode.dropped):
            answers[episode.source][REMOVED] = removed
    if unsettled := [
        episode.name for episode in gone if not episode.dropped and REMOVED not in answers[episode.source]
    ]:
        raise EvoSceneError(
            f"The store has {listing(unsettled)}, which its source no longer has. To leave that out of new runs, pass "
            "--removed-episodes drop. If the files were removed only to save room, pass --removed-episodes keep."
        )


def _check_one_instruction(base: Manifest, survey: ScanResult, request: BuildConfig) -> None:
    """A store has one default text, so an answer for a new source must not undo an earlier source's."""
    now, before = request.choices.instruction, base.settings.instruction
    if now != before and not survey.offers.keys() <= base.episode_by_name.keys():
        for source in base.sources:
            if "instruction" in source.answers and source.name not in survey.sources:
                raise EvoSceneError(
                    f"--instruction {now} would also hold for {source.name}, whose tasks contradict each other and "
                    f"were settled with --instruction {before}. If it is right there too, first run "
                    f"`evoscene-pipeline build-teachers STORE --out STORE --instruction {now}`. Else use a new --out."
                )


def _check_all_have_an_effect(base: Manifest | None, survey: ScanResult, request: BuildConfig) -> None:
    if base and not request.sources:
        if idle := [flag for flag, differs in _reading_flags(base, request).items() if differs]:
            raise EvoSceneError(
                f"{listing(idle)} can only act while the sources are read, and this command gives only a store. Give "
                "the sources too. To read stored episodes in another way, build them into a new --out."
            )
    elif request.choices.red_blue == "swap" and "red_blue" not in request.choices.inherited:
        asked = ["red_blue" in offer.scan.questions for offer in survey.offers.values()]
        if asked and not any(asked):
            raise EvoSceneError("--red-blue swap acts only on Mobile ALOHA's files, and these are none. Omit it.")


def _reading_flags(base: Manifest, request: BuildConfig) -> dict[str, bool]:
    """For each, whether it asks for something else than the store has."""
    choices, removed, same_cameras = request.choices, request.corrections.removed_episodes, not request.choices.cameras
    with suppress(BadInput):  # The store has no such camera.
        same_cameras = same_cameras or all(
            chosen_cameras(source.cameras.values(), choices.cameras) == source.cameras for source in base.sources
        )
    restores = removed == "keep" and len(base.kept_episodes) < len(base.episodes)
    return {
        "--camera": not same_cameras,
        "--red-blue": choices.red_blue != base.flags.red_blue,
        "--keep-unqualified": choices.keep_unqualified != base.flags.keep_unqualified,
        "--episodes": any(episode.number not in request.selection for episode in base.episodes),
        "--removed-episodes": removed not in (None, base.flags.removed_episodes) and not restores,
    }
