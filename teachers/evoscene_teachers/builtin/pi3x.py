"""The `pi3x` teacher: Pi3 with newer weights."""

from typing import ClassVar

from evoscene_teachers.builtin.pi3 import Pi3Teacher
from evoscene_teachers.weights.location import HubFile


class Pi3XTeacher(Pi3Teacher):
    """Runs Pi3's trunk with the weights of Pi3X. On images alone, Pi3X does no more than that."""

    name = "pi3x"
    official_weights: ClassVar = {"pi3x": HubFile("yyfz233/Pi3X", "model.safetensors")}
    unused_tensors = rf"{Pi3Teacher.unused_tensors}|(depth_encoder|ray_embed|pose_inject_blk)\.|depth_emb$|metric_"
