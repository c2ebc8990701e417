"""What the benchmark trains, and which trials it runs. Every policy is the preset `small`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from evoscene_demo.datasets import is_meta_world
from evoscene_schemas.errors import EvoSceneError

LAYOUTS = 100
SEEDS = (0, 1, 2, 3)
FEW_EPISODES = 15

# How each kind of store differs from its task's usual one.
STORES: dict[str, dict[str, object]] = {
    "int8": {},
    "fp32": {"--codec": "fp32"},
    "int4": {"--codec": "int4"},
    "stride-1": {"--stride": 1},
    "few": {"--episodes": f"0-{FEW_EPISODES - 1}", "--stride": 1},
}


class Sizes(NamedTuple):
    """How large the benchmark is. None takes the task's episodes, or the preset's steps."""

    episodes: int | None
    steps: int | None
    layouts: int


class Variant(NamedTuple):
    """One way to train and run a policy."""

    model: str  # Variants with the same model share its weights.
    settings: Mapping[str, object] = MappingProxyType({})
    store: str = "int8"
    carry_prior: bool = True


_NO_TEACHERS = {"loss.geo": 0, "loss.rep": 0, "loss.pred": 0}
VARIANTS = {
    "full": Variant("full"),
    "base": Variant("base", {"model.slots": 0}),
    "prior-reset": Variant("full", carry_prior=False),
    "velocity": Variant("velocity", {"model.action_head": "velocity"}),
    "future": Variant("future", {"model.recurrent": False, "loss.geo": 0}),
    "geo": Variant("geo", {"model.recurrent": False}),
    "no-teachers": Variant("no-teachers", _NO_TEACHERS),
    "few": Variant("few", store="few"),
    "few-no-teachers": Variant("few-no-teachers", _NO_TEACHERS, store="few"),
    "fp32": Variant("fp32", store="fp32"),
    "int4": Variant("int4", store="int4"),
    "stride-1": Variant("stride-1", store="stride-1"),
}
USUAL_VARIANTS = ("full", "base")
# The trials that docs/closed-loop.md reports.
REPORTED = {
    "memory": ("full", "prior-reset", "velocity"),
    "visible": ("full",),
    "metaworld/push-v3": (*USUAL_VARIANTS, "few", "few-no-teachers"),
    "metaworld/pick-place-v3": USUAL_VARIANTS,
    "metaworld/basketball-v3": USUAL_VARIANTS,
    "metaworld/push-v3-hidden-goal": (*USUAL_VARIANTS, "prior-reset"),
}


class Trial(NamedTuple):
    """One row of the results: a variant that is trained on a task with one seed."""

    task: str
    variant: str
    seed: int


def plan_trials(seeds: str, tasks: str, variants: str) -> list[Trial]:
    """Lists the trials for every combination of these seeds, tasks and variants.

    Each argument is a list with commas. An empty one stands for what the manual reports.
    """
    named_seeds = _parse_seeds(seeds)
    for variant in _split(variants):
        if variant not in VARIANTS:
            raise EvoSceneError(f"There is no variant {variant!r}. Choose from: {', '.join(VARIANTS)}.")

    trials = []
    for task in _split(tasks) or REPORTED:
        is_meta_world(task)  # Refuses a mistyped name before any work is done.
        for variant in _split(variants) or REPORTED.get(task, USUAL_VARIANTS):
            for seed in named_seeds or SEEDS:
                trials.append(Trial(task, variant, seed))
    return list(dict.fromkeys(trials))


def _parse_seeds(text: str) -> list[int]:
    seeds = []
    for part in _split(text):
        if not part.isdecimal():
            raise EvoSceneError(f"Cannot read the seeds {text!r}. Give whole numbers, as in 0,1,2.")
        seeds.append(int(part))
    return seeds


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()
