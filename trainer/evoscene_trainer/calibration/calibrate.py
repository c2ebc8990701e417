"""Calibrates a policy's `scene_surprise`, from top to bottom."""

from collections.abc import Sequence
from pathlib import Path

import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.storage.cache import Cache, default_cache_folder
from evoscene_trainer.calibration.chains import Chain, Recording, choose_chains, count_chunks
from evoscene_trainer.calibration.fitting import FEWEST_CHUNKS, calm_chunks, fit_calibration
from evoscene_trainer.calibration.replaying import replay_chains
from evoscene_trainer.data.replay import ReplayData
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.surprise import Calibration, Features, Projection
from evoscene_trainer.runs.export_format import CalibrationFacts, Training
from evoscene_trainer.runs.record import RunRecord

DEFAULT_CHUNKS = 2048
FEWEST_EPISODES = 10
MOST_FEATURES = 256  # Of each projection. A few thousand chunks cannot fit a larger regression.
SEED = 0


def plan_calibration(record: RunRecord, stores: Sequence[str] = (), budget: int = DEFAULT_CHUNKS) -> list[Chain]:
    """Chooses chains of at most `budget` chunks from `stores`, or else from the run's own stores."""
    recordings = []
    for location in stores or [pin.location for pin in record.stores]:
        recordings += _recordings(location, record, must_be_trained_on=not stores)
    chains = choose_chains(recordings, record.policy.architecture.spacing, budget, SEED)

    episodes = len({chain.recording.episode.name for chain in chains})
    chunks = count_chunks(chains) - len(chains)
    if episodes < FEWEST_EPISODES or chunks < FEWEST_CHUNKS:
        raise EvoSceneError(
            f"Calibration needs {FEWEST_CHUNKS} chunks with a prior from {FEWEST_EPISODES} episodes, and has {chunks} "
            f"from {episodes}. Give more episodes of this robot with --store, or raise --calibration-chunks if you "
            "have lowered it."
        )
    return chains


def calibrate(policy: Policy, chains: Sequence[Chain]) -> tuple[Calibration, CalibrationFacts]:
    """Replays the chains and fits a calibration. The policy's engine must take batches, which a CUDA graph does not."""
    arch = policy.spec.architecture
    generator = torch.Generator().manual_seed(SEED)
    scene_size = arch.slots * arch.backbone.width
    features = Features(
        of_scene=Projection.draw(scene_size, MOST_FEATURES, generator),
        of_slots=Projection.draw(arch.views * scene_size, MOST_FEATURES, generator),
    )
    replayed = replay_chains(policy, chains, features, SEED)
    if not (replayed.priors.isfinite().all() and replayed.observed.isfinite().all()):
        raise EvoSceneError("The policy's scenes are not finite. Export an earlier checkpoint, with --step.")

    is_calm = calm_chunks(replayed)
    facts = CalibrationFacts(
        chunks=int(is_calm.sum()),
        episodes=len(replayed.episode[is_calm].unique()),
        held_out=bool(replayed.is_held_out[is_calm].all()),
    )
    return fit_calibration(replayed, features), facts


def _recordings(location: str, record: RunRecord, must_be_trained_on: bool) -> list[Recording]:
    training = Training.of(record)
    store = _open(location, record)
    data = ReplayData(store, record.policy, training.instruction)
    trained_names = data.trained_episodes(training.stores)
    # A run keeps a store's path as it was typed, which may lead to another store by now.
    if must_be_trained_on and not trained_names:
        raise EvoSceneError(f"{location} has none of the run's training episodes. Give the run's stores with --store.")

    recordings = []
    for episode in store.episodes:
        if data.has_chunks(episode):
            recordings.append(Recording(data, episode, is_held_out=episode.name not in trained_names))
    return recordings


def _open(location: str, record: RunRecord) -> Store:
    """Opens a store. A remote one goes through the run's cache if this machine has it, since its shards are there."""
    settings = record.config.cache
    folder = Path(settings.folder or default_cache_folder()).expanduser()
    try:
        has_cache = "://" in location and folder.is_dir()
        return open_store(location, cache=Cache(folder, settings.gigabytes) if has_cache else None)
    except (EvoSceneError, OSError) as error:
        raise EvoSceneError(
            f"The store {location} cannot be opened ({str(error).rstrip('.')}). Say where it is with --store."
        ) from None
