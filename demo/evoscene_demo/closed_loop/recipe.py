"""What the benchmark trains, and which trials it runs."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from evoscene_demo.training import KEY_FRAMES, TRAINING
from evoscene_schemas.errors import EvoSceneError

EPISODES, STEPS, LAYOUTS = 200, 1200, 200
MAIN_SEEDS = (0, 1, 2)

TEACHER = "evoscene_demo.small_teachers:ShallowDinov2"
BUILD = ("--image-size", 28, "--key-frames", KEY_FRAMES, "--no-ray")
STORES: dict[str, tuple[object, ...]] = {
    "int8": (),
    "fp32": ("--codec", "fp32"),
    "int4": ("--codec", "int4"),
    "stride": ("--stride", 4),
}
STORES["exact"] = (*STORES["fp32"], *STORES["stride"])  # For replays, which visit only every fourth frame.


class Sizes(NamedTuple):
    episodes: int
    steps: int
    layouts: int


class Variant(NamedTuple):
    model: str  # Variants with the same model share its weights.
    settings: Mapping[str, object] = MappingProxyType({})
    store: str = "int8"
    carry_prior: bool = True


VARIANTS = {
    "base": Variant("base", {"model.slots": 0}),
    "future": Variant("future", {"model.recurrent": False, "loss.geo": 0}),
    "geo": Variant("geo", {"model.recurrent": False}),
    "prior-reset": Variant("full", carry_prior=False),
    "full": Variant("full"),
    "fp32": Variant("fp32", store="fp32"),
    "int4": Variant("int4", store="int4"),
    "stride": Variant("stride", store="stride"),
}


class Trial(NamedTuple):
    task: str
    variant: str
    seed: int


def plan_trials(seeds: str, tasks: str, variants: str) -> list[Trial]:
    """Each argument is a list with commas. What is named is run in every combination; an empty one is the default."""
    if not all(seed.isdecimal() for seed in _parts(seeds)):
        raise EvoSceneError(f"Cannot read the seeds {seeds!r}. Give whole numbers, as in 0,1,2.")
    trials = []
    for task in _chosen(tasks, TRAINING, "task"):
        for name in _chosen(variants, VARIANTS, "variant"):
            if task == "memory" or _parts(variants) or VARIANTS[name].store == "int8":
                is_main = task == "memory" and VARIANTS[name].model in ("base", "full")
                chosen = [int(seed) for seed in _parts(seeds)] or (MAIN_SEEDS if is_main else MAIN_SEEDS[:1])
                trials += [Trial(task, name, seed) for seed in chosen]
    return list(dict.fromkeys(trials))


def _chosen(text: str, known: Collection[str], what: str) -> Collection[str]:
    if unknown := [name for name in _parts(text) if name not in known]:
        raise EvoSceneError(f"There is no {what} {unknown[0]!r}. Choose from: {', '.join(known)}.")
    return _parts(text) or known


def _parts(text: str) -> list[str]:
    return text.replace(",", " ").split()
