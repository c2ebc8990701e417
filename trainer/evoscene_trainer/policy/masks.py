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
    sees: Bool[Tensor, "batch token key"]


class Presence(NamedTuple):
    """Which cameras and prompt tokens each sample really has."""

    views: Bool[Tensor, "batch view"]
    words: Bool[Tensor, "batch word"]

    def of_prefix(self, shape: Architecture) -> Bool[Tensor, "batch token"]:
        per_view = (self.views.repeat_interleave(count, dim=1) for count in (shape.tokens_per_view, shape.slots))
        return torch.cat([*per_view, self.words], dim=1)

    def prompt_start(self, shape: Architecture) -> Int[Tensor, "batch 1"]:
        return self.views.sum(dim=1, keepdim=True) * (shape.tokens_per_view + shape.backbone.prompt_gap)


def observation_slots(shape: Architecture) -> slice:
    """Where they are in the prefix."""
    start = shape.views * shape.tokens_per_view
    return slice(start, start + shape.views * shape.slots)


def prefix_visibility(shape: Architecture, present: Presence) -> Visibility:
    """For [images, observation slots, language], none of which depends on the prior."""
    device = present.views.device
    views = torch.arange(shape.views, device=device)
    image_view, slot_view = views.repeat_interleave(shape.tokens_per_view), views.repeat_interleave(shape.slots)
    view = torch.cat([image_view, slot_view, views.new_full(present.words.shape[1:], -1)])
    token = torch.arange(len(view), device=device)
    is_slot = (token >= len(image_view)) & (view >= 0)
    allowed = torch.where(is_slot[:, None], view[:, None] == view, ~is_slot)
    valid = present.of_prefix(shape)
    # An absent token sees itself, since a row with no keys would be NaN. Nothing reads its output.
    sees = (allowed & valid[:, None]) | (token[:, None] == token)
    positions = [
        valid[:, : len(image_view)].cumsum(dim=1) - 1,
        token[: len(slot_view)].expand(len(valid), -1),
        present.prompt_start(shape) + present.words.cumsum(dim=1) - 1,
    ]
    return Visibility(torch.cat(positions, dim=1), sees)


def prior_visibility(shape: Architecture, present: Presence) -> Visibility:
    """For the prior slots. The keys are [observation slots, prior slots]."""
    observed = present.views.repeat_interleave(shape.slots, dim=1)
    sees = torch.cat([observed, observed.new_ones(len(observed), shape.slots)], dim=1)
    positions = shape.views * shape.slots + torch.arange(shape.slots, device=sees.device)
    return Visibility(positions[None], sees[:, None].expand(-1, shape.slots, -1))


def joint_visibility(shape: Architecture, present: Presence) -> Visibility:
    """For [images, observation slots, language, prior slots] in one pass, when the prior is known from the start."""
    prefix, prior = prefix_visibility(shape, present), prior_visibility(shape, present)
    batch, length = prefix.positions.shape
    observed = observation_slots(shape)
    reads_slots, reads_prior = prior.sees.split([shape.views * shape.slots, shape.slots], dim=2)
    prior_rows = torch.cat([F.pad(reads_slots, (observed.start, length - observed.stop)), reads_prior], dim=2)
    sees = torch.cat([F.pad(prefix.sees, (0, shape.slots)), prior_rows], dim=1)
    return Visibility(torch.cat([prefix.positions, prior.positions.expand(batch, -1)], dim=1), sees)


def suffix_visibility(shape: Architecture, present: Presence) -> Visibility:
    """For [state, scene, actions]. The keys are [images, observation slots, language, prior slots, these]."""
    prefix = present.of_prefix(shape)
    batch, scene = len(prefix), shape.scene_tokens
    token = torch.arange(shape.suffix_tokens, device=prefix.device)
    block = (token > 0).long() + (token > scene).long()
    earlier = torch.cat([prefix, prefix.new_ones(batch, shape.slots)], dim=1)[:, None].expand(-1, len(token), -1)
    sees = torch.cat([earlier, (block[:, None] >= block).expand(batch, -1, -1)], dim=2)
    pretrained = present.prompt_start(shape) + present.words.sum(dim=1, keepdim=True) + (token - scene).clamp(min=0)
    return Visibility(torch.where(block == 1, (shape.views + 1) * shape.slots + token - 1, pretrained), sees)
