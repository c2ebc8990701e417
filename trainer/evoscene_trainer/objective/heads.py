"""The light heads that turn the policy's tokens into a teacher's features."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from evoscene_schemas.format.teacher import TeacherCard
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import learned
from evoscene_trainer.policy.network import Scene


class LayerNorm(nn.LayerNorm):
    """In fp32, also when FSDP hands over its weights in bf16."""

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float())


class CrossAttentionBlock(nn.Module):
    """Queries read a context by cross-attention, then pass through an MLP."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = LayerNorm(width)
        self.norm2 = LayerNorm(width)
        self.to_q = nn.Linear(width, heads * head_size, bias=False)
        self.to_kv = nn.Linear(width, 2 * heads * head_size, bias=False)
        self.to_out = nn.Linear(heads * head_size, width, bias=False)
        self.mlp = nn.Sequential(
            LayerNorm(width), nn.Linear(width, width, bias=False), nn.GELU(), nn.Linear(width, width, bias=False)
        )

    def forward(
        self,
        queries: Float[Tensor, "batch query width"],
        context: Float[Tensor, "batch key width"],
        visible: Bool[Tensor, "batch key"] | None = None,
        read_queries: bool = False,
    ) -> Float[Tensor, "batch query width"]:
        asking, context = self.norm2(queries), self.norm1(context)
        if read_queries:
            context = torch.cat([context, asking], dim=1)
        # Padding on the right covers the queries, when they are keys too.
        mask = None if visible is None else F.pad(visible, (0, context.shape[1] - visible.shape[1]), value=True)
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.to_q(asking), *self.to_kv(context).chunk(2, dim=-1))
        )
        read = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[:, None, None])
        queries = queries + self.to_out(read.transpose(1, 2).flatten(2))
        return queries + self.mlp(queries)


class SceneDecoder(nn.Module):
    """From a scene latent, present or future, to the 3D teacher's features of each view."""

    def __init__(self, arch: Architecture, teacher: TeacherCard, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.token_queries = learned(teacher.tokens, width)
        self.view_queries = learned(arch.views, width)
        self.scene_proj = nn.Linear(arch.backbone.width, width)
        self.readers = nn.ModuleList(CrossAttentionBlock(width, heads, max(width // heads, 1)) for _ in range(layers))
        self.to_teacher = nn.Linear(width, teacher.width)

    def forward(self, scene: Scene, views: Int[Tensor, " view"]) -> Float[Tensor, "batch view token teacher_width"]:
        x = (self.view_queries[views, None] + self.token_queries).flatten(0, 1).float().expand(len(scene), -1, -1)
        context = self.scene_proj(scene)
        for reader in self.readers:
            x = reader(x, context)
        return self.to_teacher(x).unflatten(1, (len(views), -1))


class DepthHead(nn.Module):
    """Predicts the depth teacher's features of a hidden view from the other views and the scene.

    It has the form of LingBot-VLA's depth head, so that the -depth weights can start it.
    """

    def __init__(self, arch: Architecture, teacher: TeacherCard, heads: int, head_size: int) -> None:
        super().__init__()
        width = arch.backbone.width
        self.hidden_view = learned(width)
        self.view_offset = nn.Parameter(torch.zeros(arch.views, width))  # Tells the queries which view is asked for.
        self.proj_in1 = nn.Linear(width, width)
        self.proj_in2 = nn.Linear(width, width)
        self.reader = CrossAttentionBlock(width, heads, head_size)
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
        """Hides and predicts each of `views` in turn."""
        batch, turns = len(images), len(views)
        hidden = views[:, None] == torch.arange(images.shape[1], device=views.device)
        seen = torch.where(hidden[:, :, None, None], self.proj_in2(self.hidden_view), self.proj_in2(images)[:, None])
        context = torch.cat([seen.flatten(2, 3), self.proj_in2(scene)[:, None].expand(-1, turns, -1, -1)], dim=2)
        visible = F.pad(has_view.repeat_interleave(images.shape[2], dim=1), (0, scene.shape[1]), value=True)
        queries = (self.proj_in1(bank).float() + self.view_offset[views, None]).repeat(batch, 1, 1)
        x = self.reader(queries, context.flatten(0, 1), visible.repeat_interleave(turns, dim=0), read_queries=True)
        return self.norm_out(self.proj_out(x)).unflatten(0, (batch, turns))
