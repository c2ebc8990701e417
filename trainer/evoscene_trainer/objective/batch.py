"""What the objective takes: one micro-batch. Its chunks are ordered by unroll step, then by lane."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int, Shaped, UInt8
from torch import Tensor

from evoscene_schemas.format.packing import Packing
from evoscene_schemas.format.teacher import Role
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence

TERMS = ("act_fm", "geo", "rep", "pred", "scene_fm")


class Targets(NamedTuple):
    """The teachers' features, as stored, for a few chunks from one store. All groups have the same size."""

    chunks: Int[Tensor, " member"]
    weight: Float[Tensor, " member"]  # 0 for the members that only fill the group.
    views: Int[Tensor, " store_view"]  # Where the store's views are among the run's.
    packed: dict[Role, UInt8[Tensor, "member frame row_bytes"]]
    packings: dict[Role, Packing]


class Batch(NamedTuple):
    images: Shaped[Tensor, "chunk view 3 y x"]  # RGB from 0 to 255.
    input_ids: Int[Tensor, "chunk word"]
    present: Presence
    state: Float[Tensor, "chunk state"]  # Normalised and padded, like the actions.
    actions: Float[Tensor, "chunk horizon action"]
    action_mask: Bool[Tensor, " action"]  # The robot's real dimensions.
    is_chain_start: Bool[Tensor, " chunk"]  # Starts a chain, and so takes the learned prior.
    weight: Float[Tensor, " chunk"]  # 0 for the lanes that only fill the micro-batch.
    time: Float[Tensor, " chunk"]
    noise: Flow
    targets: list[Targets]
    has_loss: Bool[Tensor, "chunk horizon action"] | None = None  # None if every dimension's kind is known.
