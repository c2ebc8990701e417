"""Chooses what a run takes from its stores: views, signals, timing and teachers. It refuses stores that disagree."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from statistics import median_low

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format import mixing
from evoscene_schemas.format.chunks import default_key_frames
from evoscene_schemas.format.images import Resize
from evoscene_schemas.format.mixing import Description, Extents, Mix
from evoscene_schemas.format.robot import Dimension, combined
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_schemas.reader.store import Store
from evoscene_trainer.config.schema import Config

USUAL_VIEWS = ("head", "left_wrist", "right_wrist")  # The order that LingBot-VLA was trained with.


@dataclass(frozen=True)
class Timing:
    """The lengths of a chunk, in frames."""

    horizon: int
    key_frames: tuple[int, ...]
    spacing: int


@dataclass(frozen=True)
class SignalChoice:
    """The signals that are joined into the state or the action."""

    keys: tuple[str, ...]
    dimensions: tuple[Dimension, ...]


def agreed[T](stores: Sequence[Store], what: str, value_of: Callable[[Store], T], remedy: str) -> T:
    """Returns the value that all stores share, or refuses them."""
    first = value_of(stores[0])
    for store in stores[1:]:
        other = value_of(store)
        if other != first:
            raise EvoSceneError(
                f"{stores[0].folder} and {store.folder} disagree on {what}: {first} against {other}. {remedy}"
            )
    return first


def choose_views(stores: Sequence[Store]) -> tuple[str, ...]:
    """Returns every view that some store has, with the usual ones first."""
    views: list[str] = []
    for store in stores:
        views += store.views
    usual = [view for view in USUAL_VIEWS if view in views]
    return tuple(dict.fromkeys(usual + views))


def choose_image_size(stores: Sequence[Store]) -> tuple[int, Resize]:
    """Returns the size of the stored images, and how they were brought to it."""
    return agreed(
        stores,
        "image size and resizing",
        lambda store: (store.settings.image_size, store.settings.resize),
        "Build them with the same --image-size and --resize.",
    )


def choose_robot(stores: Sequence[Store]) -> str | None:
    """Returns the robot's name, or None if no store states one."""
    named = [store for store in stores if store.robot.name]
    if not named:
        return None
    return agreed(named, "the robot", lambda store: store.robot.name, "Train one run per robot.")


def choose_signals(stores: Sequence[Store], what: str, chosen: tuple[str, ...] | None) -> SignalChoice:
    """Chooses the signals of the "state" or the "action": the user's, or else the stores' default."""
    remedy = f"Name signals that they share with --set data.{what}=KEY,KEY, or train one run per robot."
    keys = chosen or agreed(stores, f"the robot's {what}", lambda store: getattr(store.robot, what), remedy)
    agreed(stores, f"the width of the robot's {what}", lambda store: len(store.robot.dimensions(keys)), remedy)
    descriptions = [store.robot.dimensions(keys) for store in stores]
    return SignalChoice(keys, reduce(combined, descriptions))


def check_mixing(
    stores: Sequence[Store], extents: Sequence[Extents], state: SignalChoice, action: SignalChoice, mix: Collection[Mix]
) -> None:
    """Refuses other meanings, frame rates or units, unless the run or every store's build allows them."""
    allowed_by_builds = [set(store.manifest.flags.mix) for store in stores]
    allowed = set(mix) | set.intersection(*allowed_by_builds)
    descriptions = []
    for store in stores:
        robot = store.robot
        descriptions.append(Description(str(store.folder), robot.dimensions(state.keys), robot.dimensions(action.keys)))
    conflicts = (
        mixing.meaning_conflict(descriptions, allowed),
        mixing.rate_conflict(_rates(stores)),
        mixing.unit_conflict(extents, Description("", state.dimensions, action.dimensions)),
    )
    for topic, text in filter(None, conflicts):
        if topic == "kinds":
            raise EvoSceneError(f"{text}. Train them apart, or {_correction('--kind 0-5=KIND')}.")
        if topic not in allowed:
            label = f" If a rate is only a label, {_correction('--fps N')}." if topic == "rates" else ""
            raise EvoSceneError(f"{text}. Train them apart, or pass --set data.mix={topic} to mix them.{label}")


def choose_rate(stores: Sequence[Store]) -> float | None:
    """Returns the frame rate, or None if no store states one or if they differ."""
    rates = _rates(stores)
    if not rates or mixing.rate_conflict(rates):
        return None
    return median_low(rates)


def choose_timing(stores: Sequence[Store], config: Config) -> Timing:
    """Chooses the chunks' horizon, key frames and spacing, from the settings or else from the stores."""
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
    spacing = key_frames[0] if model.spacing == "first" else model.spacing or horizon

    setting, frames = ("model.key_frames", key_frames) if model.key_frames else ("model.horizon", (horizon,))
    if needs_features and any(frame % stride for frame in frames):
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
    """Chooses the column that teaches in a role, and checks that it is the same teacher in every store."""
    remedy = f"Choose a column that they share with --set data.teacher_{role}=COLUMN."
    name = agreed(stores, f"the {role} teacher", lambda store: _column_for(store, role, chosen), remedy)
    remedy = "Build that column again with the same teacher, weights and settings."
    for fact in ("grid", "width", "input_size", "preprocessing", "weights"):
        agreed(stores, f"{name}'s {fact}", partial(_teacher_fact, column=name, fact=fact), remedy)
    return stores[0].manifest.columns[name].teacher


def _column_for(store: Store, role: Role, chosen: str | None) -> str:
    """The user's choice; or the column with this role; or one with no role; or the one that there is."""
    cards = [column.teacher for column in store.manifest.columns.values()]
    if not cards:
        raise EvoSceneError(f"{store.folder} has no teacher column. Add one, or train with --set model.slots=0.")
    names = [card.name for card in cards]
    if chosen:
        if chosen in names:
            return chosen
        problem = f"has no column {chosen!r}"
    else:
        with_role = [card.name for card in cards if card.role == role]
        without_role = [card.name for card in cards if card.role is None]
        names = with_role or without_role or names
        if len(names) == 1:
            return names[0]
        problem = f"has several columns that could be the {role} teacher"
    setting = f"--set data.teacher_{role}=COLUMN"
    raise EvoSceneError(f"{store.folder} {problem}. Choose from {', '.join(names)} with {setting}.")


def _teacher_fact(store: Store, column: str, fact: str) -> object:
    card = store.manifest.columns[column].teacher
    if fact == "weights":  # The same weights may have come from the Hub for one store and from a file for another.
        return {network: weights.sha256 for network, weights in card.weights.items()}
    return getattr(card, fact)


def _rates(stores: Sequence[Store]) -> dict[float, str]:
    """Each frame rate, with a store that has it."""
    rates = {}
    for store in stores:
        for rate in store.manifest.rates:
            rates[rate] = str(store.folder)
    return rates


def _correction(flag: str) -> str:
    return f"correct a store with `evoscene-pipeline build-teachers STORE --out STORE {flag}`"
