"""What a run takes from its stores: views, signals, chunk timing and teachers. Stores that disagree are refused."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import median_low

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format import mixing
from evoscene_schemas.format.chunks import default_key_frames
from evoscene_schemas.format.mixing import Description, Extents, Mix
from evoscene_schemas.format.robot import Dimension, combined
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_schemas.reader.store import Store
from evoscene_trainer.config.schema import Config

USUAL_VIEWS = ("head", "left_wrist", "right_wrist")  # The order that LingBot-VLA was trained with.


@dataclass(frozen=True)
class Timing:
    horizon: int
    key_frames: tuple[int, ...]
    spacing: int


@dataclass(frozen=True)
class SignalChoice:
    keys: tuple[str, ...]
    dimensions: tuple[Dimension, ...]


def agreed[T](stores: Sequence[Store], what: str, value: Callable[[Store], T], remedy: str) -> T:
    first = value(stores[0])
    for store in stores[1:]:
        if (other := value(store)) != first:
            raise EvoSceneError(
                f"{stores[0].folder} and {store.folder} disagree on {what}: {first} against {other}. {remedy}"
            )
    return first


def choose_views(stores: Sequence[Store]) -> tuple[str, ...]:
    views = dict.fromkeys(view for store in stores for view in store.views)
    return (*(view for view in USUAL_VIEWS if view in views), *(view for view in views if view not in USUAL_VIEWS))


def choose_robot(stores: Sequence[Store]) -> str | None:
    named = [store for store in stores if store.robot.name]
    return agreed(named, "the robot", lambda store: store.robot.name, "Train one run per robot.") if named else None


def choose_signals(stores: Sequence[Store], what: str, chosen: tuple[str, ...] | None) -> SignalChoice:
    """`what` is state or action."""
    remedy = f"Name signals that they share with --set data.{what}=KEY,KEY, or train one run per robot."
    keys = chosen or agreed(stores, f"the robot's {what}", lambda store: getattr(store.robot, what), remedy)

    agreed(stores, f"the width of the robot's {what}", lambda store: len(store.robot.dimensions(keys)), remedy)
    return SignalChoice(keys, reduce(combined, (store.robot.dimensions(keys) for store in stores)))


def check_mixing(
    stores: Sequence[Store], extents: Sequence[Extents], state: SignalChoice, action: SignalChoice, mix: Collection[Mix]
) -> None:
    """Refuses other meanings, frame rates or units, unless the run or every store's build allows them."""
    allowed = {*mix, *set.intersection(*(set(store.manifest.flags.mix) for store in stores))}
    descriptions = [
        Description(str(store.folder), store.robot.dimensions(state.keys), store.robot.dimensions(action.keys))
        for store in stores
    ]
    rates = {rate: str(store.folder) for store in stores for rate in store.manifest.rates}
    conflicts = (
        mixing.meaning_conflict(descriptions, allowed),
        mixing.rate_conflict(rates),
        mixing.unit_conflict(extents, Description("", state.dimensions, action.dimensions)),
    )
    for topic, text in filter(None, conflicts):
        correction = "correct a store with `evoscene-pipeline build-teachers STORE --out STORE {}`".format
        if topic == "kinds":
            raise EvoSceneError(f"{text}. Train them apart, or {correction('--kind 0-5=KIND')}.")
        if topic not in allowed:
            label = f" If a rate is only a label, {correction('--fps N')}." if topic == "rates" else ""
            raise EvoSceneError(f"{text}. Train them apart, or pass --set data.mix={topic} to mix them.{label}")


def choose_rate(stores: Sequence[Store]) -> float | None:
    """None if no store states one, or if they differ."""
    rates = {rate: "" for store in stores for rate in store.manifest.rates}
    return None if not rates or mixing.rate_conflict(rates) else median_low(rates)


def choose_timing(stores: Sequence[Store], config: Config) -> Timing:
    model = config.model
    stride = math.lcm(*(store.settings.stride for store in stores))
    needs_features = model.slots > 0 and config.loss.pred > 0
    if model.key_frames:
        key_frames = tuple(sorted(set(model.key_frames)))
    elif model.horizon:
        key_frames = default_key_frames(stride if needs_features else 1, model.horizon)
    else:
        remedy = f"Choose multiples of {stride} with --set model.key_frames=A,B,C."
        key_frames = agreed(stores, "key frames", lambda store: store.settings.key_frames, remedy)
    horizon = model.horizon or key_frames[-1]
    spacing = model.spacing or horizon
    if needs_features and any(frame % stride for frame in (key_frames if model.key_frames else [horizon])):
        setting = "model.key_frames" if model.key_frames else "model.horizon"
        raise EvoSceneError(f"The teachers ran on every {stride}th frame only. Set {setting} to multiples of {stride}.")
    if max(spacing, *key_frames) > horizon:
        raise EvoSceneError(
            f"The spacing ({spacing}) and the key frames {key_frames} must not pass the horizon ({horizon}). "
            "Lower model.spacing or model.key_frames, or raise model.horizon."
        )
    if model.slots and model.recurrent and spacing not in key_frames:
        raise EvoSceneError(
            f"The prior is the scene at the next chunk's start, so the spacing ({spacing}) must be one of the key "
            f"frames {key_frames}. Change model.spacing or model.key_frames."
        )
    return Timing(horizon, key_frames, spacing)


def choose_teacher(stores: Sequence[Store], role: Role, chosen: str | None) -> TeacherCard:
    """The column with this role; failing that one with no role; failing that the one that there is."""
    setting = f"--set data.teacher_{role}=COLUMN"

    def name_in(store: Store) -> str:
        cards = [column.teacher for column in store.manifest.columns.values()]
        fitting = [c for c in cards if c.role == role] or [c for c in cards if c.role is None] or cards
        names = [card.name for card in (cards if chosen else fitting)]
        if not names:
            raise EvoSceneError(f"{store.folder} has no teacher column. Add one, or train with --set model.slots=0.")
        if chosen not in names and (chosen or len(names) > 1):
            problem = f"has no column {chosen!r}" if chosen else f"has several columns that could be the {role} teacher"
            raise EvoSceneError(f"{store.folder} {problem}. Choose from {', '.join(names)} with {setting}.")
        return chosen or names[0]

    name = agreed(stores, f"the {role} teacher", name_in, f"Choose a column that they share with {setting}.")
    remedy = "Build that column again with the same teacher, weights and settings."
    for field in ("grid", "width", "input_size", "preprocessing"):
        agreed(stores, f"{name}'s {field}", lambda store: getattr(_card(store, name), field), remedy)  # noqa: B023
    # The same weights may have come from the Hub for one store and from a file for another.
    agreed(stores, f"{name}'s weights", lambda s: {n: w.sha256 for n, w in _card(s, name).weights.items()}, remedy)
    return _card(stores[0], name)


def _card(store: Store, column: str) -> TeacherCard:
    return store.manifest.columns[column].teacher
