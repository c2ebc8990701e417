"""Finds a teacher by its name. There are three things to ask for.

`outline` gives its sizes, `describe` checks and hashes its weights, and `load` gives the teacher.
"""

import pkgutil
from dataclasses import dataclass

import torch

from evoscene_schemas.devices import check_compiler, choose_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.teacher import TeacherCard, Weights
from evoscene_teachers.builtin import BUILT_IN
from evoscene_teachers.builtin.base import BuiltInTeacher
from evoscene_teachers.custom import CustomTeacher
from evoscene_teachers.speed import WITHOUT_COMPILER, Speed
from evoscene_teachers.teacher import Outline, Teacher, declarations
from evoscene_teachers.weights.location import WeightsOption, file_sha256


@dataclass(frozen=True)
class Description:
    """A teacher whose weights were checked: its card for the store, and where the weights are."""

    card: TeacherCard
    # For `load` in other processes. Absolute paths, except that a custom teacher may have a Hub id.
    weights: dict[str, str]


def load(
    name: str,
    weights: WeightsOption | None = None,
    device: str | torch.device = "cpu",
    *,
    sensor_depth: bool = False,
    speed: Speed | None = None,
) -> Teacher:
    """Loads a frozen teacher, by its built-in name or as `module:Class`.

    `weights` gives a Hub id or a local path by network. The default is the official checkpoint,
    and entries for other teachers are ignored. `speed` applies only to built-in teachers, and
    defaults to the best for the device.
    """
    device = choose_device(device)
    if _is_custom(name):
        teacher = CustomTeacher.find(name, weights or {}).create()
    else:
        teacher = _create_built_in(name, weights or {}, device, sensor_depth, speed)
    return teacher.to(device).eval().requires_grad_(False)


def describe(name: str, weights: WeightsOption | None = None, sensor_depth: bool = False) -> Description:
    """Downloads, checks and hashes a teacher's weights, so that problems show before the first frame."""
    if _is_custom(name):
        return _describe_custom(name, weights or {})
    return _describe_built_in(name, weights or {}, sensor_depth)


def outline(name: str, weights: WeightsOption | None = None) -> Outline:
    """Returns a teacher's sizes and licence, with no weights downloaded or hashed."""
    if _is_custom(name):
        return CustomTeacher.find(name, weights or {}).outline()
    teacher_class = _built_in_class(name)
    locations = teacher_class.find_weights(weights or {}, sensor_depth=False)
    fields = declarations(teacher_class) | teacher_class.checkpoint_sizes(locations)
    fields["networks"] = tuple(teacher_class.official_weights)
    return Outline.model_validate(fields)


def built_in_networks() -> list[str]:
    """Names every network of a built-in teacher, as `--weights NETWORK=WHERE` spells it."""
    networks: list[str] = []
    for name in BUILT_IN:
        for network in _built_in_class(name).official_weights:
            if network not in networks:
                networks.append(network)
    return networks


def _is_custom(name: str) -> bool:
    """Tells `module:Class` from a built-in name, and refuses a name that is neither."""
    if name in BUILT_IN:
        return False
    if ":" in name:
        return True
    raise EvoSceneError(
        f"There is no teacher called {name!r}. Choose from {', '.join(BUILT_IN)}, or name your own as module:Class."
    )


def _built_in_class(name: str) -> type[BuiltInTeacher]:
    return pkgutil.resolve_name(BUILT_IN[name])


def _create_built_in(
    name: str, weights: WeightsOption, device: torch.device, sensor_depth: bool, speed: Speed | None
) -> Teacher:
    speed = speed or Speed.best_for(device)
    if speed.compiler == "inductor" and device.type != "meta":
        check_compiler(device, WITHOUT_COMPILER)
    teacher_class = _built_in_class(name)
    locations = teacher_class.find_weights(weights, sensor_depth)
    # Constants are folded on the CPU, so that they are the same for every device.
    with torch.device("meta" if device.type == "meta" else "cpu"):
        return teacher_class(locations, speed)


def _describe_built_in(name: str, weights: WeightsOption, sensor_depth: bool) -> Description:
    teacher_class = _built_in_class(name)
    locations = teacher_class.find_weights(weights, sensor_depth)
    files = {network: location.fetch() for network, location in locations.items()}
    with torch.device("meta"):  # Building the teacher checks every key and shape.
        teacher = teacher_class(locations, Speed())

    hashes = {}
    paths = {}
    for network, file in files.items():
        hashes[network] = Weights(sha256=file_sha256(file), hub_id=locations[network].hub_id)
        paths[network] = str(file)
    return Description(_make_card(teacher, hashes), paths)


def _describe_custom(reference: str, weights: WeightsOption) -> Description:
    custom = CustomTeacher.find(reference, weights)
    teacher = custom.create()
    hashes = {custom.name: Weights(sha256=custom.weights_hash(teacher), hub_id=custom.hub_id)}
    card = _make_card(teacher, hashes, code_hash=custom.code_hash())
    if not custom.where:
        return Description(card, {})
    return Description(card, {custom.name: custom.where})


def _make_card(teacher: Teacher, hashes: dict[str, Weights], code_hash: str | None = None) -> TeacherCard:
    preprocessing = {"resize": "stretch, bilinear, antialiased"}
    for setting, value in teacher.preprocessing.items():
        preprocessing[str(setting)] = str(value)
    if code_hash is not None:
        preprocessing["code"] = code_hash
    fields = declarations(teacher) | {"weights": hashes, "preprocessing": preprocessing}
    return TeacherCard.model_validate(fields)
