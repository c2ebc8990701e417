"""The light heads that turn the policy's tokens into a teacher's features."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from evoscene_schemas.format.teacher import TeacherCard
from evoscene_trainer.config.schema import HeadsConfig
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import learned_embedding
from evoscene_trainer.policy.memory import Scene

STATISTICS = ("target_mean", "target_deviation")  # The weights of a head that are measured, and not trained.


class LayerNorm(nn.LayerNorm):
    """A LayerNorm that computes in fp32, also when FSDP hands over its weights in bf16."""

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float())


class CrossAttentionBlock(nn.Module):
    """Lets queries read a context by cross-attention, and then passes them through an MLP."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = LayerNorm(width)
        self.norm2 = LayerNorm(width)
        self.to_q = nn.Linear(width, heads * head_size, bias=False)
        self.to_kv = nn.Linear(width, 2 * heads * head_size, bias=False)
        self.to_out = nn.Linear(heads * head_size, width, bias=False)
        self.mlp = nn.Sequential(
            LayerNorm(width),
            nn.Linear(width, width, bias=False),
            nn.GELU(),
            nn.Linear(width, width, bias=False),
        )

    def forward(
        self,
        queries: Float[Tensor, "batch query width"],
        context: Float[Tensor, "batch key width"],
        context_mask: Bool[Tensor, "batch key"] | None = None,
        attend_to_queries: bool = False,
    ) -> Float[Tensor, "batch query width"]:
        """Returns the updated queries. With `attend_to_queries`, they also read one another."""
        normed_queries = self.norm2(queries)
        context = self.norm1(context)
        if attend_to_queries:
            context = torch.cat([context, normed_queries], dim=1)
        mask = None
        if context_mask is not None:
            # Padding on the right covers the queries, when they are keys too.
            added_keys = context.shape[1] - context_mask.shape[1]
            mask = F.pad(context_mask, (0, added_keys), value=True)

        q = self.to_q(normed_queries)
        k, v = self.to_kv(context).chunk(2, dim=-1)
        q = self._split_heads(q)
        k = self._split_heads(k)
        v = self._split_heads(v)
        if mask is not None:
            mask = mask[:, None, None]  # The same for every head and every query.
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        queries = queries + self.to_out(attended.transpose(1, 2).flatten(2))
        return queries + self.mlp(queries)

    def _split_heads(self, x: Float[Tensor, "batch token channel"]) -> Float[Tensor, "batch head token head_size"]:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class FeatureHead(nn.Module):
    """The last layer of a head, which gives a teacher's features.

    A standardised head predicts how many deviations each feature lies from its mean in the store.
    It starts at that mean, and its loss has the same scale for every teacher. The heads of runs of
    format 1 are not standardised, and have last layers of their own.
    """

    def __init__(self, views: int, width: int, teacher: TeacherCard, standardised: bool) -> None:
        super().__init__()
        self.standardised = standardised
        if standardised:
            self.to_deviations = nn.Linear(width, teacher.width)
            # These are weights that never train, so that checkpoints and exports hold them.
            self.target_mean = nn.Parameter(torch.zeros(views, teacher.tokens, teacher.width), requires_grad=False)
            self.target_deviation = nn.Parameter(torch.ones(teacher.width), requires_grad=False)

    def in_deviations(self, error: Float[Tensor, "*shape teacher_width"]) -> Float[Tensor, "*shape teacher_width"]:
        """Brings an error in the teacher's units to the scale that the loss has."""
        return error / self.target_deviation if self.standardised else error

    def _features(
        self, x: Float[Tensor, "batch view token width"], views: Int[Tensor, " view"]
    ) -> Float[Tensor, "batch view token teacher_width"]:
        return self.target_mean[views] + self.target_deviation * self.to_deviations(x)


class SceneDecoder(FeatureHead):
    """Decodes a scene, present or future, into the 3D teacher's features of each view."""

    def __init__(self, arch: Architecture, teacher: TeacherCard, sizes: HeadsConfig, standardised: bool) -> None:
        width = sizes.decoder_width
        super().__init__(arch.views, width, teacher, standardised)
        heads = sizes.decoder_heads
        head_size = max(width // heads, 1)
        self.token_queries = learned_embedding(teacher.tokens, width)
        self.view_queries = learned_embedding(arch.views, width)
        self.scene_proj = nn.Linear(arch.backbone.width, width)
        self.readers = nn.ModuleList(CrossAttentionBlock(width, heads, head_size) for _ in range(sizes.decoder_layers))
        if not standardised:
            self.to_teacher = nn.Linear(width, teacher.width)

    def forward(self, scene: Scene, views: Int[Tensor, " view"]) -> Float[Tensor, "batch view token teacher_width"]:
        x = self.view_queries[views, None] + self.token_queries  # A query for each token of each view.
        x = x.flatten(0, 1).float().expand(len(scene), -1, -1)
        context = self.scene_proj(scene)
        for block in self.readers:
            x = block(x, context)
        x = x.unflatten(1, (len(views), -1))
        return self._features(x, views) if self.standardised else self.to_teacher(x)


class DepthHead(FeatureHead):
    """Predicts the depth teacher's features of a hidden view from the other views and the scene.

    It has the form of LingBot-VLA's depth head, so that the -depth weights can start it.
    """

    def __init__(self, arch: Architecture, teacher: TeacherCard, sizes: HeadsConfig, standardised: bool) -> None:
        width = arch.backbone.width
        super().__init__(arch.views, width, teacher, standardised)
        self.hidden_view = learned_embedding(width)  # Stands in for each token of the hidden view.
        # Tells the queries which view is asked for.
        self.view_offset = nn.Parameter(torch.zeros(arch.views, width))
        self.proj_in1 = nn.Linear(width, width)
        self.proj_in2 = nn.Linear(width, width)
        self.reader = CrossAttentionBlock(width, sizes.depth_heads, sizes.depth_head_size)
        if not standardised:
            self.proj_out = nn.Linear(width, teacher.width)
            self.norm_out = LayerNorm(teacher.width)

    def forward(
        self,
        bank: Float[Tensor, "token width"],
        images: Float[Tensor, "batch all_views image_token width"],
        has_view: Bool[Tensor, "batch all_views"],
        scene: Scene,
        views: Int[Tensor, " view"],
    ) -> Float[Tensor, "batch view token teacher_width"]:
        """Hides and predicts each of `views`. Each of them becomes a sample of its own."""
        batch, all_views, tokens_per_view, _ = images.shape
        view_count = len(views)

        is_hidden = views[:, None] == torch.arange(all_views, device=views.device)
        masked_images = torch.where(  # [batch, view, all_views, image_token, width]
            is_hidden[:, :, None, None],
            self.proj_in2(self.hidden_view),
            self.proj_in2(images)[:, None],
        )
        image_context = masked_images.flatten(2, 3)
        scene_context = self.proj_in2(scene)[:, None].expand(-1, view_count, -1, -1)
        context = torch.cat([image_context, scene_context], dim=2)

        context_mask = has_view.repeat_interleave(tokens_per_view, dim=1)
        context_mask = F.pad(context_mask, (0, scene.shape[1]), value=True)  # The scene is always there.
        queries = self.proj_in1(bank).float() + self.view_offset[views, None]

        queries = queries.repeat(batch, 1, 1)
        context = context.flatten(0, 1)
        context_mask = context_mask.repeat_interleave(view_count, dim=0)
        x = self.reader(queries, context, context_mask, attend_to_queries=True)
        x = x.unflatten(0, (batch, view_count))
        return self._features(x, views) if self.standardised else self.norm_out(self.proj_out(x))
