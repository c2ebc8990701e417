"""Decides a new run: what the config leaves to the stores and to the pretrained weights."""

import math
import uuid
from collections.abc import Collection, Iterator
from itertools import zip_longest

import numpy as np
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.text import listing
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.statistics import fit_vectors, pair_with_state
from evoscene_trainer.policy.architecture import TOKEN_PIXELS, Architecture
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.folder import Ancestry, RunRecord, tokenizer_checksum
from evoscene_trainer.training.kept_statistics import kept_statistics
from evoscene_trainer.weights.origin import Origin, OwnWeights

BANK_SIZE = 256  # With no depth teacher to follow: LingBot-Depth's, so that the ablations share one policy.
FEWEST_STEPS, MOST_STEPS = 200, 20_000  # For a run that is sized by epochs.


def plan_run(corpus: Corpus, config: Config, origin: Origin | None, tokenizer: Tokenizer) -> RunRecord:
    model, timing = config.model, corpus.timing
    if config.lora.rank and not origin:
        raise EvoSceneError("LoRA would freeze a random VLM. Set init.weights, or lora.rank=0.")
    if isinstance(origin, OwnWeights):
        if model.action_head != (head := origin.spec.architecture.action_head):
            raise EvoSceneError(f"{origin.where} was trained with model.action_head={head}. Leave out that setting.")
    elif model.action_head == "clean" and origin:
        raise EvoSceneError("model.action_head=clean is for a model that starts from nothing. Set init.weights=null.")
    if model.slots and model.recurrent and not config.loss.scene_fm:
        raise EvoSceneError(
            "Only scene_fm trains the scene that is carried. Give loss.scene_fm a weight, or set model.recurrent=false."
        )
    backbone = origin.backbone(config) if origin else config.backbone
    if (words := max(tokenizer.get_vocab().values()) + 1) > backbone.vocabulary:
        raise EvoSceneError(
            f"The tokenizer has {words} tokens and the model only {backbone.vocabulary}. Set init.tokenizer to the "
            "model's own, or raise backbone.vocabulary."
        )
    relative_to = pair_with_state(corpus, config.data.relative_actions)
    state, action = fit_vectors(corpus, config.data, relative_to, kept_statistics(origin, corpus, config, relative_to))
    teachers = {role: need.teacher for role, need in corpus.needs.items()}
    architecture = Architecture(
        backbone=backbone.replace(
            state_width=max(backbone.state_width, max(state.places) + 1),
            action_width=max(backbone.action_width, max(action.places) + 1),
        ),
        views=len(corpus.views),
        image_size=model.image_size or TOKEN_PIXELS * math.ceil(corpus.image_size / TOKEN_PIXELS),
        horizon=timing.horizon,
        key_frames=timing.key_frames,
        spacing=timing.spacing,
        slots=model.slots,
        bank_size=teachers["depth"].tokens if "depth" in teachers else BANK_SIZE,
        recurrent=model.recurrent and model.slots > 0,
        euler_steps=model.euler_steps,
        action_head=model.action_head,
    )
    spec = PolicySpec(
        architecture=architecture,
        robot=corpus.robot,
        views=corpus.views,
        camera_sets=tuple(dict.fromkeys(source.store.views for source in corpus.sources)),
        image_size=corpus.image_size,
        resize=corpus.resize,
        layout=config.data.layout,
        state=state,
        action=action,
        relative_to=relative_to,
        fps=corpus.fps,
    )
    pins = tuple(source.pin for source in corpus.sources)
    return RunRecord(
        config=config,
        policy=spec,
        teachers=teachers,
        stores=pins,
        tokenizer=tokenizer_checksum(tokenizer),
        identity=uuid.uuid4().hex,
        ancestry=origin.ancestry if isinstance(origin, OwnWeights) else Ancestry(),
    )


def check_sizes_are_obeyed(config: Config, origin: Origin, typed: Collection[str]) -> None:
    for name, size in origin.backbone(config):
        if f"backbone.{name}" in typed and size != getattr(config.backbone, name):
            raise EvoSceneError(
                f"{origin.where} has backbone.{name}={size}, and its weights fit no other. Leave out that setting, or "
                "start from nothing with init.weights=null."
            )


def total_steps(config: Config, corpus: Corpus) -> int:
    by_epochs = math.ceil(config.epochs * corpus.chunks(held_out=False) / config.batch.chunks)
    return config.steps or int(np.clip(by_epochs, FEWEST_STEPS, MOST_STEPS))


def describe(record: RunRecord, corpus: Corpus) -> list[str]:
    """The choices that a user should check before spending a GPU on them."""
    spec, arch = record.policy, record.policy.architecture
    held_out = sum(len(pin.held_out) for pin in record.stores)
    lines = [
        f"Data: {corpus.chunks(held_out=False):,} chunks to train on; episodes held out for validation: {held_out}.",
        f"Views: {', '.join(spec.views)}. State: {', '.join(spec.state.signals)} ({len(spec.state.dimensions)}). "
        f"Action: {', '.join(spec.action.signals)} ({len(spec.action.dimensions)}).",
        f"Chunks: horizon {arch.horizon}, spacing {arch.spacing}, key frames {arch.key_frames}.",
    ]
    if not record.config.steps:
        steps = total_steps(record.config, corpus)
        limited = f", since it is kept within {FEWEST_STEPS} to {MOST_STEPS:,}; give --steps for another length"
        lines.append(f"The run takes {steps:,} steps{limited if steps in (FEWEST_STEPS, MOST_STEPS) else ''}.")
    if unknown := [dimension.name for dimension in spec.action.dimensions if dimension.kind == "unknown"]:
        lines.append(f"Of unknown kind, so never relative and with no loss past an episode's end: {listing(unknown)}.")
    if record.config.data.relative_actions:
        pairs = zip(spec.action.dimensions, spec.relative_to, strict=True)
        moves = [f"{d.name} - {spec.state.dimensions[origin].name}" for d, origin in pairs if origin is not None]
        lines.append(f"Relative actions: {', '.join(moves)}.")
    for role, teacher in record.teachers.items():
        relation = "is" if teacher.role == role else "stands in for"
        lines.append(f"{teacher.name} {relation} the {role} teacher.")
    if still := [d.name for d, spread in zip(spec.action.dimensions, spec.action.spread, strict=True) if not spread]:
        lines.append(f"These actions never vary, and the policy will hold them as they are: {', '.join(still)}.")
    return lines


def describe_origin(record: RunRecord, corpus: Corpus, origin: Origin | None) -> Iterator[str]:
    """What the starting weights have to learn anew."""
    spec = record.policy
    if not origin:
        yield "Starting from nothing: init.weights is null, so all weights are random."
    if kept := kept_statistics(origin, corpus, record.config, spec.relative_to):
        changed = [
            f"{what} {dimension.name}"
            for what, vector, scales in (("state", spec.state, kept.state), ("action", spec.action, kept.action))
            for dimension, *scale, before in zip_longest(vector.dimensions, vector.centre, vector.spread, scales)
            if tuple(scale) != before
        ]
        exceptions = f", apart from what does not suit these data: {listing(changed)}" if changed else ""
        yield f"Normalisation: that of the starting weights{exceptions}."
    elif origin:
        yield "Normalisation: fitted anew to these data."
    if not isinstance(origin, OwnWeights):
        return
    before, now = (
        {"robot": own.robot, "views": own.views, "layout": own.layout}
        | own.architecture.model_dump(include={"image_size", "horizon", "key_frames", "spacing", "slots", "recurrent"})
        for own in (origin.spec, spec)
    )
    if changes := [f"{key} from {before[key]} to {now[key]}" for key in now if before[key] != now[key]]:
        yield f"Changed since {origin.where}: {'; '.join(changes)}."
    marks = [store.marks for store in origin.ancestry.stores if store.marks]
    held_out = (source.held_out_episodes() for source in corpus.sources)
    if seen := [name for own in held_out for name in sorted(set().union(*map(own.marked, marks)))]:
        yield f"Validation will look too good: the starting weights were trained on {listing(seen)}."
