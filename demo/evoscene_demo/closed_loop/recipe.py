"""What the benchmark trains, and which trials it runs."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from evoscene_demo.training import KEY_FRAMES, TRAINING
from evoscene_schemas.errors import EvoSceneError

EPISODES = 200
STEPS = 1200
LAYOUTS = 200
# By default, these models of the memory task get three seeds, and everything else gets the first.
MAIN_MODELS = ("base", "full")
MAIN_SEEDS = (0, 1, 2)

TEACHER = "evoscene_demo.small_teachers:ShallowDinov2"
BUILD_OPTIONS = ("--image-size", 28, "--key-frames", KEY_FRAMES, "--no-ray")
# What each kind of store adds to `BUILD_OPTIONS`.
STORES: dict[str, tuple[object, ...]] = {
    "int8": (),
    "fp32": ("--codec", "fp32"),
    "int4": ("--codec", "int4"),
    "stride": ("--stride", 4),
    "exact": ("--codec", "fp32", "--stride", 4),  # For replays, which visit only every fourth frame.
}


class Sizes(NamedTuple):
    """How large the benchmark is: episodes to train on, steps to train for, and layouts to test on."""

    episodes: int
    steps: int
    layouts: int


class Variant(NamedTuple):
    """One way to train and run a policy."""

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
    """One row of the results: a variant that is trained on a task with one seed."""

    task: str
    variant: str
    seed: int


def plan_trials(seeds: str, tasks: str, variants: str) -> list[Trial]:
    """Lists the trials for every combination of these seeds, tasks and variants.

    Each argument is a list with commas. An empty one stands for the default.
    """
    named_seeds = _parse_seeds(seeds)
    named_tasks = _parse_names(tasks, TRAINING, "task")
    named_variants = _parse_names(variants, VARIANTS, "variant")

    trials = []
    for task in named_tasks or TRAINING:
        for variant in named_variants or _default_variants(task):
            for seed in named_seeds or _default_seeds(task, variant):
                trial = Trial(task, variant, seed)
                if trial not in trials:
                    trials.append(trial)
    return trials


def _default_variants(task: str) -> list[str]:
    """Only the memory task compares the kinds of store."""
    if task == "memory":
        return list(VARIANTS)
    return [name for name, variant in VARIANTS.items() if variant.store == "int8"]


def _default_seeds(task: str, variant: str) -> tuple[int, ...]:
    if task == "memory" and VARIANTS[variant].model in MAIN_MODELS:
        return MAIN_SEEDS
    return MAIN_SEEDS[:1]


def _parse_seeds(text: str) -> list[int]:
    seeds = []
    for part in _split(text):
        if not part.isdecimal():
            raise EvoSceneError(f"Cannot read the seeds {text!r}. Give whole numbers, as in 0,1,2.")
        seeds.append(int(part))
    return seeds


def _parse_names(text: str, known: Collection[str], noun: str) -> list[str]:
    names = _split(text)
    for name in names:
        if name not in known:
            raise EvoSceneError(f"There is no {noun} {name!r}. Choose from: {', '.join(known)}.")
    return names


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()
