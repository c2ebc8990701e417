"""Says which tokens attend to which, and at which position each token stands.

Rows are queries, and columns are keys:

                 images  slots of v  language  prior  state  scene  actions
    images         x                    x
    slots of v   view v      x
    language       x                    x
    prior                   all                  x
    state          x        all         x        x      x
    scene          x        all         x        x      x      x
    actions        x        all         x        x      x      x       x

That is for denoised scenes. Queried scenes see the actions, and the actions do not see them.

Images, language, state and actions keep the positions that LingBot-VLA gives them: a running count
of the valid ones. Slots, prior and scene tokens are counted apart, from zero, so that they move no
pretrained token.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from evoscene_trainer.policy.architecture import Architecture

NO_VIEW = -1  # The view of a language token.


class Visibility(NamedTuple):
    """The positions of a pass's tokens, and the keys that each of them attends to."""

    positions: Int[Tensor, "#batch token"]
    mask: Bool[Tensor, "batch token key"]


class Presence(NamedTuple):
    """Which cameras and prompt tokens each sample really has. The others are padding."""

    views: Bool[Tensor, "batch view"]
    token_mask: Bool[Tensor, "batch token"]

    def of_prefix(self, arch: Architecture) -> Bool[Tensor, "batch prefix_token"]:
        """Marks the real tokens among [images, observation slots, language]."""
        images = self.views.repeat_interleave(arch.tokens_per_view, dim=1)
        slots = self.views.repeat_interleave(arch.slots, dim=1)
        return torch.cat([images, slots, self.token_mask], dim=1)

    def prompt_start(self, arch: Architecture) -> Int[Tensor, "batch 1"]:
        """Returns the position of the prompt's first token, which follows the real images."""
        positions_per_view = arch.tokens_per_view + arch.backbone.prompt_gap
        return self.views.sum(dim=1, keepdim=True) * positions_per_view


def observation_slots(arch: Architecture) -> slice:
    """Returns where the observation slots are among the tokens of the prefix."""
    start = arch.views * arch.tokens_per_view
    return slice(start, start + arch.views * arch.slots)


def prefix_visibility(arch: Architecture, present: Presence) -> Visibility:
    """Lays out [images, observation slots, language], none of which depends on the prior."""
    device = present.views.device
    views = torch.arange(arch.views, device=device)
    view_of_image = views.repeat_interleave(arch.tokens_per_view)
    view_of_slot = views.repeat_interleave(arch.slots)
    view_of_language = views.new_full(present.token_mask.shape[1:], NO_VIEW)
    view = torch.cat([view_of_image, view_of_slot, view_of_language])
    image_tokens = len(view_of_image)

    token = torch.arange(len(view), device=device)
    is_slot = (token >= image_tokens) & (view >= 0)
    # A slot sees the tokens of its own view. Any other token sees all but the slots.
    allowed = torch.where(is_slot[:, None], view[:, None] == view, ~is_slot)
    valid = present.of_prefix(arch)
    mask = allowed & valid[:, None]
    # An absent token sees itself, since a row with no keys would be NaN. Nothing reads its output.
    mask = mask | (token[:, None] == token)

    image_positions = valid[:, :image_tokens].cumsum(dim=1) - 1
    slot_positions = token[: len(view_of_slot)].expand(len(valid), -1)
    language_positions = present.prompt_start(arch) + present.token_mask.cumsum(dim=1) - 1
    positions = torch.cat([image_positions, slot_positions, language_positions], dim=1)
    return Visibility(positions, mask)


def prior_visibility(arch: Architecture, present: Presence) -> Visibility:
    """Lays out the prior slots. Their keys are [observation slots, prior slots]."""
    sees_observation = present.views.repeat_interleave(arch.slots, dim=1)
    sees_prior = sees_observation.new_ones(len(sees_observation), arch.slots)
    mask = torch.cat([sees_observation, sees_prior], dim=1)
    positions = arch.views * arch.slots + torch.arange(arch.slots, device=mask.device)
    return Visibility(positions[None], mask[:, None].expand(-1, arch.slots, -1))


def joint_visibility(arch: Architecture, present: Presence) -> Visibility:
    """Lays out [images, observation slots, language, prior slots] for a single pass.

    That is possible when the prior is known from the start, as it is on the robot.
    """
    prefix = prefix_visibility(arch, present)
    prior = prior_visibility(arch, present)
    batch, prefix_length = prefix.positions.shape
    slots = observation_slots(arch)

    sees_observation, sees_prior = prior.mask.split([arch.views * arch.slots, arch.slots], dim=2)
    sees_prefix = F.pad(sees_observation, (slots.start, prefix_length - slots.stop))
    prior_rows = torch.cat([sees_prefix, sees_prior], dim=2)
    prefix_rows = F.pad(prefix.mask, (0, arch.slots))
    mask = torch.cat([prefix_rows, prior_rows], dim=1)

    positions = torch.cat([prefix.positions, prior.positions.expand(batch, -1)], dim=1)
    return Visibility(positions, mask)


def suffix_visibility(arch: Architecture, present: Presence, with_scene: bool = True) -> Visibility:
    """Lays out the expert's tokens, which are [state, scene, actions], or [state, actions].

    Their keys are [images, observation slots, language, prior slots, state, scene, actions].
    """
    valid = present.of_prefix(arch)
    batch = len(valid)
    scene_tokens = arch.scene_tokens if with_scene else 0
    token = torch.arange(1 + scene_tokens + arch.horizon, device=valid.device)
    is_scene = (token > 0) & (token <= scene_tokens)
    is_action = token > scene_tokens
    # A token sees its own block and the earlier ones. The state is always the first.
    is_last_block = is_action if arch.future_scenes == "denoised" else is_scene
    block = (token > 0).long() + is_last_block.long()

    sees_cache = torch.cat([valid, valid.new_ones(batch, arch.slots)], dim=1)
    sees_cache = sees_cache[:, None].expand(-1, len(token), -1)
    sees_suffix = (block[:, None] >= block).expand(batch, -1, -1)
    mask = torch.cat([sees_cache, sees_suffix], dim=2)

    prompt_end = present.prompt_start(arch) + present.token_mask.sum(dim=1, keepdim=True)
    pretrained_positions = prompt_end + (token - scene_tokens).clamp(min=0)
    # The scene's positions follow those of the observation slots and the prior slots.
    scene_positions = (arch.views + 1) * arch.slots + token - 1
    return Visibility(torch.where(is_scene, scene_positions, pretrained_positions), mask)
