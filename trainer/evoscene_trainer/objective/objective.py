"""Computes the losses of one micro-batch, with the recurrence unrolled along its lanes."""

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
from evoscene_trainer.objective.heads import DepthHead, FeatureHead, SceneDecoder
from evoscene_trainer.objective.predictor import ScenePredictor
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Context, Flow, TimeConditioning, shift_time
from evoscene_trainer.policy.kv_cache import KVCache
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.network import PolicyNetwork, Prefix

TIME_FLOOR = 0.1  # Bounds the scene loss's weight of 1 / time².
ALL_CHUNKS = slice(None)

Scenes = Float[Tensor, "chunk frame slot width"]  # Now, and then at each key frame.


class LossOutput(NamedTuple):
    """The losses of a micro-batch, and the priors that it leaves for the next one."""

    # A mean over elements, summed over the chunk's views and key frames. The caller knows how many
    # of those the global batch has, and divides.
    losses: Float[Tensor, "term chunk"]
    carried: Scene  # Each lane's next prior, detached.


class FeaturePreview(NamedTuple):
    """The 3D teacher's features of one chunk: now, and then at each key frame."""

    predicted: Float[Tensor, "frame view token width"]
    true: Float[Tensor, "frame view token width"]
    images: Float[Tensor, "view 3 y x"]


class Objective(nn.Module):
    """The whole model that is trained: the policy, and the heads that only its losses need."""

    def __init__(
        self, arch: Architecture, config: Config, teachers: Mapping[Role, TeacherCard], standardised: bool
    ) -> None:
        super().__init__()
        heads = config.heads
        self.arch = arch
        self.roles = tuple(teachers)
        self.action_error: Callable[..., Tensor] = F.l1_loss if config.loss.action_error == "l1" else F.mse_loss
        self.at_euler_times = config.loss.times == "euler"
        self.policy = PolicyNetwork(arch)
        if arch.slots:
            self.predictor = ScenePredictor(arch, heads.predictor_layers)
        if "3d" in teachers:
            self.decoder = SceneDecoder(arch, teachers["3d"], heads, standardised)
        if "depth" in teachers:
            self.depth_head = DepthHead(arch, teachers["depth"], heads, standardised)

    def heads(self) -> dict[Role, FeatureHead]:
        """Returns the head that predicts each teacher's features."""
        return {role: self.decoder if role == "3d" else self.depth_head for role in self.roles}

    def forward(self, batch: Batch, carried: Scene) -> LossOutput:
        """Computes each chunk's losses. `carried` holds the prior that each lane starts with."""
        arch = self.arch
        if self.at_euler_times:
            rounded_time = (batch.time * arch.euler_steps).ceil() / arch.euler_steps
            batch = batch._replace(time=rounded_time)
        batch = batch._replace(time=shift_time(batch.time, arch.time_shift))

        prefix = self.policy.observe(batch.images, batch.input_ids, batch.present)
        conditioning = self.policy.expert.condition_on(batch.time)
        if arch.recurrent:
            scenes, context = self._unroll_recurrence(batch, prefix, conditioning, carried)
        else:  # No chunk waits for another.
            scenes, context = self._from_first_prior(batch, prefix)

        noisy = self._add_noise(batch, ALL_CHUNKS, scenes)
        velocity, clean_scene = self.policy.expert(context, batch.state, noisy, conditioning)
        if arch.recurrent:
            lanes = len(carried)
            carried = self.policy.next_prior(clean_scene[-lanes:])

        losses = self._feature_losses(batch, prefix, scenes)
        losses["act_fm"] = self._action_loss(batch, velocity)
        if arch.slots:
            losses["scene_fm"] = self._scene_loss(batch, clean_scene, scenes)
        if arch.has_outlook:
            losses["outlook"] = self._outlook_loss(batch, scenes[:, 0])
        stacked = torch.stack([losses[term] for term in TERMS])
        return LossOutput(stacked * batch.weight, carried.detach())

    def replay(self, batch: Batch, carried: Scene) -> tuple[Float[Tensor, "chunk horizon action"], Scene]:
        """Samples each chunk's actions as the robot would, with no sight of the true ones."""
        prefix = self.policy.observe(batch.images, batch.input_ids, batch.present)
        actions = []
        for chunks, step_prefix in _unroll_steps(prefix, lanes=len(carried)):
            _, context = self.policy.correct(step_prefix, carried, batch.is_chain_start[chunks])
            noise = Flow(batch.noise.actions[chunks], batch.noise.scene[chunks])
            clean = self.policy.sample(context, batch.state[chunks], noise, batch.action_mask)
            if self.arch.recurrent:
                carried = self.policy.next_prior(clean.scene)
            actions.append(clean.actions)
        return torch.cat(actions), carried

    def preview(self, batch: Batch) -> FeaturePreview:
        """Predicts the 3D features of the first chunk that has targets, from the learned prior."""
        prefix = self.policy.observe(batch.images, batch.input_ids, batch.present)
        scenes, _ = self._from_first_prior(batch, prefix)

        targets = batch.targets[0]
        chunk = targets.chunks[0]
        true = decode(targets.packed["3d"][0], targets.packings["3d"])
        predicted = self.decoder(scenes[chunk, : len(true)], targets.views)
        return FeaturePreview(predicted, true, batch.images[chunk, targets.views])

    def scene_losses(
        self, scenes: Float[Tensor, "member frame slot width"], targets: Targets
    ) -> Float[Tensor, "member frame"]:
        """Compares decoded scenes with the 3D teacher's features.

        The first frame gives `rep` and the others give `pred`, all through the one decoder.
        """
        predicted = self.decoder(scenes.flatten(0, 1), targets.views)
        predicted = predicted.unflatten(0, scenes.shape[:2])  # [member, frame, view, token, width]
        features = decode(targets.packed["3d"], targets.packings["3d"])
        distance = self.decoder.in_deviations(predicted - features).abs()
        return distance.mean(dim=(3, 4)).sum(dim=2)

    def depth_losses(
        self,
        images: Float[Tensor, "member view token width"],
        has_view: Bool[Tensor, "member view"],
        scene: Scene,
        targets: Targets,
    ) -> Float[Tensor, " member"]:
        """Computes `geo`, by comparing the depth head's output with the depth teacher's features."""
        predicted = self.depth_head(self.policy.slots.bank, images, has_view, scene, targets.views)
        features = decode(targets.packed["depth"][:, 0], targets.packings["depth"])
        error = self.depth_head.in_deviations(predicted - features)
        distance = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
        return distance.mean(dim=(2, 3)).sum(dim=1)

    def image_tokens(self, hidden: Float[Tensor, "chunk token width"]) -> Float[Tensor, "chunk view token width"]:
        """Picks each view's image tokens out of the prefix."""
        views = self.arch.views
        tokens_per_view = self.arch.tokens_per_view
        return hidden[:, : views * tokens_per_view].unflatten(1, (views, tokens_per_view))

    def _unroll_recurrence(
        self, batch: Batch, prefix: Prefix, conditioning: TimeConditioning, carried: Scene
    ) -> tuple[Scenes, Context]:
        """Goes along the lanes chunk after chunk, each on the prior that the one before leaves.

        No gradient passes from one chunk to the next through the expert. So the expert runs here
        only for the prior's value. Its losses come from one later pass over all chunks, which
        launches a quarter of the kernels.
        """
        lanes = len(carried)
        steps = len(batch.time) // lanes
        conditionings = conditioning.split(steps)
        has_wrong_prior = batch.has_wrong_prior
        if has_wrong_prior is not None:
            batch = batch._replace(is_chain_start=batch.is_chain_start & ~has_wrong_prior)
        all_scenes = []
        caches = []
        for step, (chunks, step_prefix) in enumerate(_unroll_steps(prefix, lanes)):
            if has_wrong_prior is not None:
                # With a gradient, the chain before would learn to mark its last prior as one to ignore.
                carried = torch.where(has_wrong_prior[chunks, None, None], carried.detach(), carried)
            scenes, context = self._correct_and_predict(batch, chunks, step_prefix, carried)
            all_scenes.append(scenes)
            caches.append(context.cache)
            if step < steps - 1:
                carried = self._straight_through_prior(batch, chunks, scenes, context, conditionings[step])
        # A weight that was cast with no gradient must not serve the pass that needs one.
        torch.clear_autocast_cache()
        scenes = torch.cat(all_scenes)
        cache = KVCache.concatenate(caches, "batch")
        return scenes, self.policy.context(cache, batch.present, scenes[:, 0])

    def _straight_through_prior(
        self, batch: Batch, chunks: slice, scenes: Scenes, context: Context, conditioning: TimeConditioning
    ) -> Scene:
        """Returns the prior that these chunks leave for the next ones.

        Its value is the expert's, as it will be on the robot. Its gradient goes to the predictor,
        which thereby learns to keep what later chunks need.
        """
        with torch.no_grad():
            state = batch.state[chunks]
            noisy = self._add_noise(batch, chunks, scenes)
            denoised = self.policy.expert(context, state, noisy, conditioning)
        future = scenes[:, 1:]
        zero_with_gradient = future - future.detach()
        return self.policy.next_prior(denoised.scene + zero_with_gradient)

    def _from_first_prior(self, batch: Batch, prefix: Prefix) -> tuple[Scenes, Context]:
        """Does what `_correct_and_predict` does, as if every chunk began a chain."""
        restarted = batch._replace(is_chain_start=torch.ones_like(batch.is_chain_start))
        unused_prior = batch.time.new_zeros(len(batch.time), *self.arch.scene_size)
        return self._correct_and_predict(restarted, ALL_CHUNKS, prefix, unused_prior)

    def _correct_and_predict(
        self, batch: Batch, chunks: slice, prefix: Prefix, carried: Scene
    ) -> tuple[Scenes, Context]:
        """Returns these chunks' scenes, now and at the key frames, and what their expert reads."""
        scene, context = self.policy.correct(prefix, carried, batch.is_chain_start[chunks])
        now = scene[:, None]
        if not self.arch.slots:
            return now, context
        future = self.predictor(batch.state[chunks], scene, batch.actions[chunks])
        return torch.cat([now, future], dim=1), context

    def _add_noise(self, batch: Batch, chunks: slice, scenes: Scenes) -> Flow:
        """Mixes noise into the true actions and future scenes of these chunks, for the expert to remove."""
        time = batch.time[chunks]
        actions = torch.lerp(batch.actions[chunks], batch.noise.actions[chunks], time[:, None, None])
        scene_noise = batch.noise.scene[chunks]
        if not scene_noise.numel():
            return Flow(actions, scene_noise)
        future = scenes[:, 1:].detach()
        return Flow(actions, torch.lerp(future, scene_noise, time[:, None, None, None]))

    def _scene_loss(
        self, batch: Batch, clean_scene: Float[Tensor, "chunk key_frame slot width"], scenes: Scenes
    ) -> Float[Tensor, " chunk"]:
        """Computes `scene_fm`, the squared error of the expert's future scenes against the predictor's."""
        future = scenes[:, 1:].detach()
        distance = (clean_scene - future).square().mean(dim=(1, 2, 3))
        if self.arch.future_scenes == "queried":
            return distance
        # Dividing by time² turns the clean scene's error into its velocity's.
        return distance / batch.time.clamp(min=TIME_FLOOR).square()

    def _action_loss(self, batch: Batch, velocity: Float[Tensor, "chunk horizon action"]) -> Float[Tensor, " chunk"]:
        """Computes `act_fm`, as a mean over the robot's real dimensions."""
        # A head that gives the clean actions is judged on those, and their error is the velocity's
        # times the time.
        scale = batch.time[:, None, None] if self.arch.action_head == "clean" else 1
        predicted = scale * velocity
        target = scale * (batch.noise.actions - batch.actions)
        errors = self.action_error(predicted, target, reduction="none")
        if batch.has_loss is not None:
            errors = errors * batch.has_loss
        by_dimension = errors.mean(dim=1) * batch.action_mask
        return by_dimension.sum(dim=1) / batch.action_mask.sum()

    def _outlook_loss(self, batch: Batch, scene: Scene) -> Float[Tensor, " chunk"]:
        """Computes `outlook`, as a mean over the robot's real dimensions."""
        assert batch.later_states is not None and batch.state_mask is not None
        predicted = self.policy.expert.outlook.later_states(scene, batch.state)
        by_dimension = (predicted - batch.later_states).abs().mean(dim=1) * batch.state_mask
        return by_dimension.sum(dim=1) / batch.state_mask.sum()

    def _feature_losses(self, batch: Batch, prefix: Prefix, scenes: Scenes) -> dict[str, Float[Tensor, " chunk"]]:
        """Computes `rep`, `pred` and `geo`. The other terms, and chunks with no targets, get zeros.

        It works group by group, and again in the backward pass, so that only one group's features
        are ever in fp32.
        """
        losses = dict.fromkeys(TERMS, torch.zeros_like(batch.time))
        images = self.image_tokens(prefix.hidden)
        for targets in batch.targets:
            for term, values in self._group_losses(batch, images, scenes, targets).items():
                losses[term] = losses[term].index_add(0, targets.chunks, values * targets.weight)
        return losses

    def _group_losses(
        self, batch: Batch, images: Float[Tensor, "chunk view token width"], scenes: Scenes, targets: Targets
    ) -> dict[str, Float[Tensor, " member"]]:
        def run(function: Callable[..., Tensor], *arguments: object) -> Tensor:
            if len(batch.targets) == 1:  # A lone group has nothing to make room for.
                return function(*arguments)
            return recomputed(function, *arguments)

        losses = {}
        group_scenes = scenes.index_select(0, targets.chunks)
        if "3d" in self.roles:
            frames = targets.packed["3d"].shape[1]
            by_frame = run(self.scene_losses, group_scenes[:, :frames], targets)
            losses["rep"] = by_frame[:, 0]
            losses["pred"] = by_frame[:, 1:].sum(dim=1)
        if "depth" in self.roles:
            group_images = images.index_select(0, targets.chunks)
            has_view = batch.present.views.index_select(0, targets.chunks)
            losses["geo"] = run(self.depth_losses, group_images, has_view, group_scenes[:, 0], targets)
        return losses


def recomputed[T](function: Callable[..., T], *arguments: object) -> T:
    """Calls a function and keeps none of its activations: the backward pass computes them again.

    Nothing in the model is random, so no generator state is kept either.
    """
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _unroll_steps(prefix: Prefix, lanes: int) -> Iterator[tuple[slice, Prefix]]:
    """Yields, for each unroll step, where its chunks are in the micro-batch and their prefix."""
    steps = len(prefix.hidden) // lanes
    for step, step_prefix in enumerate(prefix.split(steps)):
        yield slice(step * lanes, (step + 1) * lanes), step_prefix
