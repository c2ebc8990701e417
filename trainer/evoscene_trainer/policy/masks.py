"""Who sees whom, and at which position. Rows are queries, columns are keys.

                 images  slots of v  language  prior  state  scene  actions
    images         x                    x
    slots of v   view v      x
    language       x                    x
    prior                   all                  x
    state          x        all         x        x      x
    scene          x        all         x        x      x      x
    actions        x        all         x        x      x      x       x

Images, language, state and actions keep the positions that LingBot-VLA gives them: a running count of the valid
ones. Slots, prior and scene tokens are counted apart, from zero, so that they move no pretrained token.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from evoscene_trainer.policy.architecture import Architecture


class Visibility(NamedTuple):
    positions: Int[Tensor, "#batch token"]
    mask: Bool[Tensor, "batch token key"]


class Presence(NamedTuple):
    """Which cameras and prompt tokens each sample really has."""

    views: Bool[Tensor, "batch view"]
    token_mask: Bool[Tensor, "batch word"]

    def of_prefix(self, arch: Architecture) -> Bool[Tensor, "batch token"]:
        per_view = (self.views.repeat_interleave(count, dim=1) for count in (arch.tokens_per_view, arch.slots))
        return torch.cat([*per_view, self.token_mask], dim=1)

    def prompt_start(self, arch: Architecture) -> Int[Tensor, "batch 1"]:
        return self.views.sum(dim=1, keepdim=True) * (arch.tokens_per_view + arch.backbone.prompt_gap)


def observation_slots(arch: Architecture) -> slice:
    """Where they are in the prefix."""
    start = arch.views * arch.tokens_per_view
    return slice(start, start + arch.views * arch.slots)


def prefix_visibility(arch: Architecture, present: Presence) -> Visibility:
    """For [images, observation slots, language], none of which depends on the prior."""
    device = present.views.device
    views = torch.arange(arch.views, device=device)
    image_view, slot_view = views.repeat_interleave(arch.tokens_per_view), views.repeat_interleave(arch.slots)
    view = torch.cat([image_view, slot_view, views.new_full(present.token_mask.shape[1:], -1)])
    token = torch.arange(len(view), device=device)
    is_slot = (token >= len(image_view)) & (view >= 0)
    allowed = torch.where(is_slot[:, None], view[:, None] == view, ~is_slot)
    valid = present.of_prefix(arch)
    # An absent token sees itself, since a row with no keys would be NaN. Nothing reads its output.
    mask = (allowed & valid[:, None]) | (token[:, None] == token)
    positions = [
        valid[:, : len(image_view)].cumsum(dim=1) - 1,
        token[: len(slot_view)].expand(len(valid), -1),
        present.prompt_start(arch) + present.token_mask.cumsum(dim=1) - 1,
    ]
    return Visibility(torch.cat(positions, dim=1), mask)


def prior_visibility(arch: Architecture, present: Presence) -> Visibility:
    """For the prior slots. The keys are [observation slots, prior slots]."""
    observed = present.views.repeat_interleave(arch.slots, dim=1)
    mask = torch.cat([observed, observed.new_ones(len(observed), arch.slots)], dim=1)
    positions = arch.views * arch.slots + torch.arange(arch.slots, device=mask.device)
    return Visibility(positions[None], mask[:, None].expand(-1, arch.slots, -1))


def joint_visibility(arch: Architecture, present: Presence) -> Visibility:
    """For [images, observation slots, language, prior slots] in one pass, when the prior is known from the start."""
    prefix, prior = prefix_visibility(arch, present), prior_visibility(arch, present)
    batch, length = prefix.positions.shape
    observed = observation_slots(arch)
    reads_slots, reads_prior = prior.mask.split([arch.views * arch.slots, arch.slots], dim=2)
    prior_rows = torch.cat([F.pad(reads_slots, (observed.start, length - observed.stop)), reads_prior], dim=2)
    mask = torch.cat([F.pad(prefix.mask, (0, arch.slots)), prior_rows], dim=1)
    return Visibility(torch.cat([prefix.positions, prior.positions.expand(batch, -1)], dim=1), mask)


def suffix_visibility(arch: Architecture, present: Presence) -> Visibility:
    """For [state, scene, actions]. The keys are [images, observation slots, language, prior slots, these]."""
    prefix = present.of_prefix(arch)
    batch, scene = len(prefix), arch.scene_tokens
    token = torch.arange(arch.suffix_tokens, device=prefix.device)
    block = (token > 0).long() + (token > scene).long()
    earlier = torch.cat([prefix, prefix.new_ones(batch, arch.slots)], dim=1)[:, None].expand(-1, len(token), -1)
    mask = torch.cat([earlier, (block[:, None] >= block).expand(batch, -1, -1)], dim=2)
    pretrained = present.prompt_start(arch) + present.token_mask.sum(dim=1, keepdim=True) + (token - scene).clamp(min=0)
    return Visibility(torch.where(block == 1, (arch.views + 1) * arch.slots + token - 1, pretrained), mask)
