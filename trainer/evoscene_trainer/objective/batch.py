"""The tensors of one micro-batch, which is what the objective takes."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int, Shaped, UInt8
from torch import Tensor

from evoscene_schemas.format.packing import Packing
from evoscene_schemas.format.teacher import Role
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence

# The paper's five losses, and one of ours:
#   act_fm     flow matching on the actions
#   geo        the depth teacher's features of a view that is hidden
#   rep        the 3D teacher's features now, decoded from the scene
#   pred       the 3D teacher's features at the key frames, decoded from the predicted scenes
#   scene_fm   flow matching on the future scenes
#   outlook    the robot's state many chunks later, predicted from the scene
TERMS = ("act_fm", "geo", "rep", "pred", "scene_fm", "outlook")


class Targets(NamedTuple):
    """The teachers' features, as stored, for a group of chunks from one store.

    In a compiled run, and in one of recipe 1, all groups have the same number of members.
    """

    chunks: Int[Tensor, " member"]  # Where each member is in the micro-batch.
    weight: Float[Tensor, " member"]  # 0 for the members that only fill the group.
    views: Int[Tensor, " store_view"]  # Where the store's views are among the run's.
    packed: dict[Role, UInt8[Tensor, "member frame row_bytes"]]
    packings: dict[Role, Packing]


class Batch(NamedTuple):
    """One micro-batch. Its chunks are ordered by unroll step, and then by lane."""

    images: Shaped[Tensor, "chunk view 3 y x"]  # RGB from 0 to 255.
    input_ids: Int[Tensor, "chunk token"]
    present: Presence
    state: Float[Tensor, "chunk state"]  # Normalised and padded, like the actions.
    actions: Float[Tensor, "chunk horizon action"]
    action_mask: Bool[Tensor, " action"]  # The robot's real dimensions.
    is_chain_start: Bool[Tensor, " chunk"]  # Such a chunk takes the learned prior.
    weight: Float[Tensor, " chunk"]  # 0 for the lanes that only fill the micro-batch.
    time: Float[Tensor, " chunk"]  # The flow's time: 1 is pure noise, and 0 is clean.
    noise: Flow
    targets: list[Targets]
    # Which actions count in the loss. None if every dimension's kind is known, and so all count.
    has_loss: Bool[Tensor, "chunk horizon action"] | None = None
    later_states: Float[Tensor, "chunk moment state"] | None = None  # The outlook's targets.
    state_mask: Bool[Tensor, " state"] | None = None  # The robot's real dimensions.
    # The chain starts that are trained on the prior of the lane's last chain, in place of the learned one.
    has_wrong_prior: Bool[Tensor, " chunk"] | None = None
