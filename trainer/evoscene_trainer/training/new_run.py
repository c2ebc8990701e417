"""Decides a new run: all that the config leaves to the stores and to the starting weights."""

import math
import uuid
from collections.abc import Collection
from typing import Literal

import numpy as np
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import RETIRED, Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.statistics import fit_vectors, pair_with_state
from evoscene_trainer.policy.architecture import TOKEN_PIXELS, Architecture, Backbone
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.folder import tokenizer_checksum
from evoscene_trainer.runs.record import Ancestry, RunRecord
from evoscene_trainer.training.kept_statistics import kept_statistics
from evoscene_trainer.weights.origin import Origin, OwnWeights

BANK_SIZE = 256  # With no depth teacher to follow: LingBot-Depth's, so that the ablations share one policy.
FEWEST_STEPS = 200  # These two limit a run that is sized by epochs.
MOST_STEPS = 20_000


def plan_run(corpus: Corpus, config: Config, origin: Origin | None, tokenizer: Tokenizer) -> RunRecord:
    """Makes the record of a new run, with the policy's sizes and statistics."""
    _check_settings(config, origin)
    backbone = origin.backbone(config) if origin else config.backbone
    _check_vocabulary(tokenizer, backbone)
    relative_to = pair_with_state(corpus, config.data.relative_actions)
    kept = kept_statistics(origin, corpus, config, relative_to)
    state, action = fit_vectors(corpus, config.data, relative_to, kept)
    backbone = backbone.replace(
        state_width=max(backbone.state_width, max(state.places) + 1),
        action_width=max(backbone.action_width, max(action.places) + 1),
    )
    camera_sets = [source.store.views for source in corpus.sources]
    spec = PolicySpec(
        architecture=_architecture(corpus, config, backbone, origin),
        robot=corpus.robot,
        views=corpus.views,
        camera_sets=tuple(dict.fromkeys(camera_sets)),
        image_size=corpus.image_size,
        resize=corpus.resize,
        layout=config.data.layout,
        state=state,
        action=action,
        relative_to=relative_to,
        fps=corpus.fps,
    )
    return RunRecord(
        config=config,
        policy=spec,
        teachers={role: target.teacher for role, target in corpus.targets.items()},
        stores=tuple(source.pin for source in corpus.sources),
        tokenizer=tokenizer_checksum(tokenizer),
        identity=uuid.uuid4().hex,
        ancestry=origin.ancestry if isinstance(origin, OwnWeights) else Ancestry(),
        recipe=choose_recipe(config, origin),
    )


def choose_recipe(config: Config, origin: Origin | None) -> Literal[1, 2]:
    """Keeps weights of recipe 1 to it, so that their expert and their heads go on as they were trained.

    Those that only now gain scenes have neither heads nor scenes to keep.
    """
    if not isinstance(origin, OwnWeights):
        return 2
    trained = origin.spec.architecture
    gains_scenes = config.model.slots > 0 and not trained.slots
    # An export does not state its recipe, but only the second predicts a change.
    return 2 if trained.predicts_change or gains_scenes else 1


def check_sizes_are_obeyed(config: Config, origin: Origin, typed: Collection[str]) -> None:
    """Refuses a size that the user typed and the starting weights contradict."""
    for name, size in origin.backbone(config):
        if f"backbone.{name}" in typed and size != getattr(config.backbone, name):
            raise EvoSceneError(
                f"{origin.where} has backbone.{name}={size}, and its weights fit no other. Leave out that setting, or "
                "start from nothing with init.weights=null."
            )


def total_steps(config: Config, corpus: Corpus) -> int:
    """Returns the step at which the run ends."""
    if config.steps:
        return config.steps
    by_epochs = math.ceil(config.epochs * corpus.chunks(held_out=False) / config.batch.chunks)
    return int(np.clip(by_epochs, FEWEST_STEPS, MOST_STEPS))


def _check_settings(config: Config, origin: Origin | None) -> None:
    model = config.model
    settings = config.flat()
    defaults = Config().flat()
    for key in RETIRED:
        if settings[key] != defaults[key]:
            raise EvoSceneError(f"A new run no longer takes {key}. Leave it out: --preset small learns without it.")
    if config.lora.rank and not origin:
        raise EvoSceneError("LoRA would freeze a random VLM. Set init.weights, or lora.rank=0.")
    if isinstance(origin, OwnWeights):
        head = origin.spec.architecture.action_head
        if model.action_head != head:
            raise EvoSceneError(f"{origin.where} was trained with model.action_head={head}. Leave out that setting.")
    elif model.action_head == "clean" and origin:
        raise EvoSceneError("model.action_head=clean is for a model that starts from nothing. Set init.weights=null.")
    if model.slots and model.recurrent and not config.loss.scene_fm:
        raise EvoSceneError(
            "Only scene_fm trains the scene that is carried. Give loss.scene_fm a weight, or set model.recurrent=false."
        )


def _check_vocabulary(tokenizer: Tokenizer, backbone: Backbone) -> None:
    tokens = max(tokenizer.get_vocab().values()) + 1
    if tokens > backbone.vocabulary:
        raise EvoSceneError(
            f"The tokenizer has {tokens} tokens and the model only {backbone.vocabulary}. Set init.tokenizer to the "
            "model's own, or raise backbone.vocabulary."
        )


def _architecture(corpus: Corpus, config: Config, backbone: Backbone, origin: Origin | None) -> Architecture:
    model = config.model
    depth = corpus.targets.get("depth")
    rounded_image_size = TOKEN_PIXELS * math.ceil(corpus.image_size / TOKEN_PIXELS)
    shares_chunk = model.action_head == "clean"
    has_outlook = config.loss.outlook > 0
    if isinstance(origin, OwnWeights):  # A trained expert keeps its form.
        shares_chunk = origin.spec.architecture.shares_chunk
        has_outlook = has_outlook or origin.spec.architecture.has_outlook
    memory_width = round(model.memory * backbone.width) if model.slots else 0
    if memory_width == backbone.width:
        raise EvoSceneError(
            f"model.memory={model.memory} takes all {backbone.width} channels of a scene, which leaves none to "
            "predict. Lower it."
        )
    return Architecture(
        backbone=backbone,
        views=len(corpus.views),
        image_size=model.image_size or rounded_image_size,
        horizon=corpus.timing.horizon,
        key_frames=corpus.timing.key_frames,
        spacing=corpus.timing.spacing,
        slots=model.slots,
        bank_size=depth.teacher.tokens if depth else BANK_SIZE,
        recurrent=model.recurrent and model.slots > 0,
        euler_steps=model.euler_steps,
        action_head=model.action_head,
        time_shift=model.time_shift,
        future_scenes=model.future_scenes,
        predicts_change=choose_recipe(config, origin) > 1,
        memory_width=memory_width,
        has_outlook=has_outlook and model.slots > 0,
        shares_chunk=shares_chunk,
    )
