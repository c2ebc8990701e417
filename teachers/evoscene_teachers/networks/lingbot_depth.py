"""The encoder of LingBot-Depth: an image's tokens attend to the tokens of its depth map."""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.transformer import Linear
from evoscene_teachers.networks.vit import PATCH, SIZE, EncoderConfig, Images, TappedEncoder, patches

NEAREST_VALID_METRES = 0.01
FARTHEST_VISIBLE = 200.0  # Upstream compares after the logarithm, so this binds only for linear depth.


class DepthEncoderConfig(EncoderConfig):
    depth_emb_mode: Literal["conv_1c"]
    img_depth_fuse_mode: Literal["cat_token"]
    img_mask_ratio: float = 0


class LingBotDepthConfig(BaseModel):
    encoder: DepthEncoderConfig
    remap_depth_in: Literal["log", "linear"] = "log"


class LingBotDepth(nn.Module):
    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        self.config = weights.config(LingBotDepthConfig)
        if self.config.encoder.img_mask_ratio:
            raise weights.error("its model_config masks image tokens (img_mask_ratio), which is only for training")
        self.encoder = TappedEncoder(weights / "encoder", self.config.encoder)
        backbone = weights / "encoder.backbone"
        # The teacher that comes with LingBot-VLA 2 has the second name.
        name = "depth_mask_patch_embed" if "depth_mask_patch_embed.proj.weight" in backbone else "depth_patch_embed"
        self.embed_depth = Linear(backbone / name / "proj", self.encoder.width, 1, PATCH, PATCH)

    def forward(
        self, images: Images, metres: Float[Tensor, "image rows columns"], hide_holes: bool
    ) -> Float[Tensor, "image 256 width"]:
        """With `hide_holes`, nothing attends to a depth patch that has no valid pixel."""
        depth = patches(F.interpolate(metres[:, None], SIZE, mode="nearest"))
        valid = depth.isfinite() & (depth > NEAREST_VALID_METRES)
        depth = torch.where(valid, depth.log() if self.config.remap_depth_in == "log" else depth, 0)
        # Upstream finds holes by their zero, so on the log scale exactly 1 m is one too.
        visible = ((depth != 0) & (depth <= FARTHEST_VISIBLE)).any(dim=-1) if hide_holes else None
        # Upstream also adds 1 to image tokens and 2 to depth tokens. Every LayerNorm removes that again.
        tokens = self.embed_depth(depth) + self.encoder.embed.positions
        return self.encoder(images, tokens, visible)[0]
