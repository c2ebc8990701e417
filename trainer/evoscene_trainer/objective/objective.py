"""The five losses of one micro-batch, with the recurrence unrolled along its lanes."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from evoscene_schemas.codec import decode
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_trainer.config.schema import Config
from evoscene_trainer.objective.batch import TERMS, Batch, Targets
from evoscene_trainer.objective.heads import DepthHead, SceneDecoder
from evoscene_trainer.objective.predictor import ScenePredictor
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Context, Flow, TimeConditioning
from evoscene_trainer.policy.layers import Cache
from evoscene_trainer.policy.network import PolicyNetwork, Prefix, Scene

TIME_FLOOR = 0.1  # Bounds the scene loss's weight of 1 / time².

Scenes = Float[Tensor, "chunk frame slot width"]  # Now, and then at each key frame.


class LossOutput(NamedTuple):
    # A mean over elements, summed over the chunk's views and key frames. The caller knows how many of those the
    # global batch has, and divides.
    losses: Float[Tensor, "term chunk"]
    carried: Scene  # Each lane's next prior, detached.


class FeaturePreview(NamedTuple):
    """The 3D teacher's features of one chunk: now, then at each key frame."""

    predicted: Float[Tensor, "frame view token width"]
    true: Float[Tensor, "frame view token width"]
    images: Float[Tensor, "view 3 y x"]


class Objective(nn.Module):
    def __init__(self, arch: Architecture, config: Config, teachers: Mapping[Role, TeacherCard]) -> None:
        super().__init__()
        heads = config.heads
        self.arch, self.roles = arch, tuple(teachers)
        self.action_error: Callable[..., Tensor] = F.l1_loss if config.loss.action_error == "l1" else F.mse_loss
        self.at_euler_times = config.loss.times == "euler"
        self.policy = PolicyNetwork(arch)
        if arch.slots:
            self.predictor = ScenePredictor(arch, heads.predictor_layers)
        if "3d" in teachers:
            sizes = heads.decoder_width, heads.decoder_heads, heads.decoder_layers
            self.decoder = SceneDecoder(arch, teachers["3d"], *sizes)
        if "depth" in teachers:
            self.depth_head = DepthHead(arch, teachers["depth"], heads.depth_heads, heads.depth_head_size)

    def forward(self, batch: Batch, carried: Scene) -> LossOutput:
        if self.at_euler_times:
            batch = batch._replace(time=(batch.time * self.arch.euler_steps).ceil() / self.arch.euler_steps)
        prefix = self.policy.observe(batch.images, batch.input_ids, batch.present)
        clock = self.policy.expert.clock(batch.time)
        if self.arch.recurrent:
            scenes, context = self._follow_lanes(batch, prefix, clock, carried)
        else:  # No chunk waits for another.
            scenes, context = self._scenes(batch, slice(None), prefix, batch.noise.scene[:, 0])
        noisy = _noisy(batch, slice(None), scenes)
        velocity, clean_scene = self.policy.expert(context, batch.state, noisy, clock)
        if self.arch.recurrent:
            carried = self.policy.next_prior(clean_scene[-len(carried) :])

        losses = self._anchor_errors(batch, prefix, scenes)
        # A head that gives the clean actions is judged on those, and their error is the velocity's times the time.
        scale = batch.time[:, None, None] if self.arch.action_head == "clean" else 1
        action_errors = self.action_error(
            scale * velocity, scale * (batch.noise.actions - batch.actions), reduction="none"
        )
        if batch.has_loss is not None:
            action_errors = action_errors * batch.has_loss
        losses["act_fm"] = (action_errors.mean(dim=1) * batch.action_mask).sum(dim=1) / batch.action_mask.sum()
        if self.arch.slots:
            distance = (clean_scene - scenes[:, 1:].detach()).square().mean(dim=(1, 2, 3))
            losses["scene_fm"] = distance / batch.time.clamp(min=TIME_FLOOR).square()
        return LossOutput(torch.stack([losses[term] for term in TERMS]) * batch.weight, carried.detach())

    def replay(self, batch: Batch, carried: Scene) -> tuple[Float[Tensor, "chunk horizon action"], Scene]:
        """Samples each chunk's actions as the robot would, with no sight of the true ones."""
        prefix = self.policy.observe(batch.images, batch.input_ids, batch.present)
        actions = []
        for at, observed in self._unroll(prefix, lanes=len(carried)):
            _, context = self.policy.correct(observed, carried, batch.is_chain_start[at])
            noise = Flow(batch.noise.actions[at], batch.noise.scene[at])
            clean = self.policy.sample(context, batch.state[at], noise, batch.action_mask)
            carried = self.policy.next_prior(clean.scene) if self.arch.recurrent else carried
            actions.append(clean.actions)
        return torch.cat(actions), carried

    def preview(self, batch: Batch) -> FeaturePreview:
        """For the first chunk that has targets, on a fresh prior."""
        prefix, targets = self.policy.observe(batch.images, batch.input_ids, batch.present), batch.targets[0]
        afresh = batch._replace(is_chain_start=torch.ones_like(batch.is_chain_start))
        scenes, _ = self._scenes(afresh, slice(None), prefix, batch.noise.scene[:, 0])
        chunk, true = targets.chunks[0], decode(targets.packed["3d"][0], targets.packings["3d"])
        predicted = self.decoder(scenes[chunk, : len(true)], targets.views)
        return FeaturePreview(predicted, true, batch.images[chunk, targets.views])

    def scene_errors(
        self, scenes: Float[Tensor, "member frame slot width"], targets: Targets
    ) -> Float[Tensor, "member frame"]:
        """`rep` for the first frame and `pred` for the others, all through the one decoder."""
        predicted = self.decoder(scenes.flatten(0, 1), targets.views).unflatten(0, scenes.shape[:2])
        distance = (predicted - decode(targets.packed["3d"], targets.packings["3d"])).abs()
        return distance.mean(dim=(3, 4)).sum(dim=2)

    def depth_errors(
        self,
        images: Float[Tensor, "member view token width"],
        has_view: Bool[Tensor, "member view"],
        scene: Scene,
        targets: Targets,
    ) -> Float[Tensor, " member"]:
        predicted = self.depth_head(self.policy.slots.bank, images, has_view, scene, targets.views)
        features = decode(targets.packed["depth"][:, 0], targets.packings["depth"])
        return F.smooth_l1_loss(predicted, features, reduction="none").mean(dim=(2, 3)).sum(dim=1)

    def image_tokens(self, hidden: Float[Tensor, "chunk token width"]) -> Float[Tensor, "chunk view token width"]:
        views, tokens = self.arch.views, self.arch.tokens_per_view
        return hidden[:, : views * tokens].unflatten(1, (views, tokens))

    def _follow_lanes(
        self, batch: Batch, prefix: Prefix, clock: TimeConditioning, carried: Scene
    ) -> tuple[Scenes, Context]:
        """Chunk after chunk, each on the prior that the one before leaves.

        No gradient passes from one chunk to the next through the expert. So it runs here only for the prior's value,
        and its losses come from one later pass over all chunks, which launches a quarter of the kernels.
        """
        steps = len(batch.time) // len(carried)
        latents, caches = [], []
        for (at, observed), step_clock in zip(self._unroll(prefix, len(carried)), clock.split(steps), strict=True):
            scenes, context = self._scenes(batch, at, observed, carried)
            latents.append(scenes)
            caches.append(context.cache)
            if len(latents) < steps:
                with torch.no_grad():
                    predicted = self.policy.expert(context, batch.state[at], _noisy(batch, at, scenes), step_clock)
                # Straight-through. The value is the expert's, as it will be on the robot. The gradient goes to the
                # predictor, which thereby learns to keep what later chunks need.
                future = scenes[:, 1:]
                carried = self.policy.next_prior(predicted.scene + (future - future.detach()))
        torch.clear_autocast_cache()  # A weight that was cast with no gradient must not serve the pass that needs one.
        return torch.cat(latents), self.policy.context(Cache.joined(caches, "batch"), batch.present)

    def _scenes(self, batch: Batch, at: slice, observed: Prefix, carried: Scene) -> tuple[Scenes, Context]:
        """For the chunks at `at`, with what their expert reads."""
        scene, context = self.policy.correct(observed, carried, batch.is_chain_start[at])
        if not self.arch.slots:
            return torch.cat([scene[:, None], batch.noise.scene[at]], dim=1), context
        return torch.cat([scene[:, None], self.predictor(batch.state[at], scene, batch.actions[at])], dim=1), context

    def _anchor_errors(self, batch: Batch, prefix: Prefix, scenes: Scenes) -> dict[str, Float[Tensor, " chunk"]]:
        """Group by group, and again in the backward pass, so that only one group's features are ever in fp32."""
        losses = dict.fromkeys(TERMS, torch.zeros_like(batch.time))
        images = self.image_tokens(prefix.hidden)
        # A lone group has nothing to make room for.
        run: Callable[..., Tensor] = recomputed if len(batch.targets) > 1 else operator.call
        for targets in batch.targets:
            found: dict[str, Tensor] = {}
            latents = scenes.index_select(0, targets.chunks)
            if "3d" in self.roles:
                frames = targets.packed["3d"].shape[1]
                by_frame = run(self.scene_errors, latents[:, :frames], targets)
                found |= {"rep": by_frame[:, 0], "pred": by_frame[:, 1:].sum(dim=1)}
            if "depth" in self.roles:
                seen = (tensor.index_select(0, targets.chunks) for tensor in (images, batch.present.views))
                found["geo"] = run(self.depth_errors, *seen, latents[:, 0], targets)
            for term, values in found.items():
                losses[term] = losses[term].index_add(0, targets.chunks, values * targets.weight)
        return losses

    @staticmethod
    def _unroll(prefix: Prefix, lanes: int) -> Iterator[tuple[slice, Prefix]]:
        for step, observed in enumerate(prefix.split(len(prefix.hidden) // lanes)):
            yield slice(step * lanes, (step + 1) * lanes), observed


def _noisy(batch: Batch, at: slice, scenes: Scenes) -> Flow:
    """What the expert is given for the chunks at `at`, whose `scenes` these are."""
    time = batch.time[at]
    return Flow(
        torch.lerp(batch.actions[at], batch.noise.actions[at], time[:, None, None]),
        torch.lerp(scenes[:, 1:].detach(), batch.noise.scene[at], time[:, None, None, None]),
    )


def recomputed[T](function: Callable[..., T], *arguments: object) -> T:
    """Keeps none of the call's activations. Nothing in the model is random, so no generator state is kept either."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
