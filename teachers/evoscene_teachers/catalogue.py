"""From a teacher's name to its outline (no weights), its description (weights checked) or the teacher itself."""

from dataclasses import dataclass
from pathlib import Path

import torch

from evoscene_schemas.devices import check_compiler, choose_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.teacher import TeacherCard, Weights
from evoscene_teachers.built_in import BuiltIn, LingBotDepthTeacher, Pi3Teacher, Pi3XTeacher
from evoscene_teachers.custom import CustomTeacher
from evoscene_teachers.dinov2 import Dinov2Teacher
from evoscene_teachers.sources import WeightsLocation, Where, sha256
from evoscene_teachers.speed import WITHOUT_COMPILER, Speed
from evoscene_teachers.teacher import DECLARATIONS, Outline, Teacher

BUILT_IN: dict[str, type[BuiltIn]] = {
    kind.name: kind for kind in (Pi3Teacher, Pi3XTeacher, LingBotDepthTeacher, Dinov2Teacher)
}


@dataclass(frozen=True)
class Description:
    card: TeacherCard
    weights: dict[str, str]  # For `load` in other processes. Absolute paths, but for an own teacher's Hub id.


def load(
    name: str,
    weights: Where | None = None,
    device: str | torch.device = "cpu",
    *,
    sensor_depth: bool = False,
    speed: Speed | None = None,
) -> Teacher:
    """A frozen teacher, by its built-in name or as `module:Class`.

    `weights` gives a Hub id or a local path by network; entries for other teachers are ignored, and the default is
    the official checkpoint. `speed` applies to built-in teachers and defaults to the best for the device.
    """
    device = choose_device(device)
    if _is_own(name):
        teacher = CustomTeacher.find(name, weights or {}).create()
    else:
        speed = speed or Speed.best_for(device)
        if speed.compiler == "inductor" and device.type != "meta":
            check_compiler(device, WITHOUT_COMPILER)
        # Constants are folded on the CPU, so that they are the same for every device.
        with torch.device("meta" if device.type == "meta" else "cpu"):
            teacher = BUILT_IN[name](_sources(name, weights, sensor_depth), speed)
    return teacher.to(device).eval().requires_grad_(False)


def describe(name: str, weights: Where | None = None, sensor_depth: bool = False) -> Description:
    """Downloads, checks and hashes a teacher's weights, so that any problem shows before the first frame."""
    if _is_own(name):
        own = CustomTeacher.find(name, weights or {})
        teacher = own.create()
        hub_id = own.where if own.where and not Path(own.where).is_absolute() else None
        hashes = {own.name: Weights(sha256=own.weights_hash(teacher), hub_id=hub_id)}
        return Description(_card(teacher, hashes, code=own.code_hash()), {own.name: own.where} if own.where else {})

    sources = _sources(name, weights, sensor_depth)
    files = {network: source.fetch() for network, source in sources.items()}
    with torch.device("meta"):  # Building it checks every key and shape.
        teacher = BUILT_IN[name](sources, Speed())
    hashes = {network: Weights(sha256=sha256(path), hub_id=sources[network].hub_id) for network, path in files.items()}
    return Description(_card(teacher, hashes), {network: str(path) for network, path in files.items()})


def outline(name: str, weights: Where | None = None) -> Outline:
    """A teacher's sizes and licence, with no weights downloaded or hashed."""
    if _is_own(name):
        return CustomTeacher.find(name, weights or {}).outline()
    kind = BUILT_IN[name]
    sizes = kind.sizes(_sources(name, weights, sensor_depth=False)[name])
    return Outline.model_validate({**_declarations(kind), **sizes, "networks": kind.networks})


def _is_own(name: str) -> bool:
    if name not in BUILT_IN and ":" not in name:
        raise EvoSceneError(
            f"There is no teacher called {name!r}. Choose from {', '.join(BUILT_IN)}, or name your own as module:Class."
        )
    return name not in BUILT_IN


def _sources(name: str, weights: Where | None, sensor_depth: bool) -> dict[str, WeightsLocation]:
    needed = [network for network in BUILT_IN[name].networks if not (sensor_depth and network == "moge")]
    return {network: WeightsLocation.find(network, weights or {}) for network in needed}


def _declarations(teacher: Teacher | type[Teacher]) -> dict[str, object]:
    return {field: getattr(teacher, field) for field in DECLARATIONS}


def _card(teacher: Teacher, weights: dict[str, Weights], **notes: str) -> TeacherCard:
    settings = {str(key): str(value) for key, value in teacher.preprocessing.items()}
    preprocessing = {"resize": "stretch, bilinear, antialiased", **settings, **notes}
    return TeacherCard.model_validate({**_declarations(teacher), "weights": weights, "preprocessing": preprocessing})
