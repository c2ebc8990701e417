"""The encoder of LingBot-Depth: an image's tokens attend to the tokens of its depth map."""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel
from torch import Tensor, nn

from evoscene_teachers.networks.transformer import Linear
from evoscene_teachers.networks.vit import PATCH, SIZE, EncoderConfig, Images, TappedEncoder, patchify
from evoscene_teachers.weights.checkpoint import Checkpoint

NEAREST_VALID_METRES = 0.01
FARTHEST_VISIBLE = 200.0  # Upstream compares after the logarithm, so this binds only for linear depth.


class DepthEncoderConfig(EncoderConfig):
    """The options of LingBot-Depth's encoder. Those that are not implemented here are refused."""

    depth_emb_mode: Literal["conv_1c"]
    img_depth_fuse_mode: Literal["cat_token"]
    img_mask_ratio: float = 0


class LingBotDepthConfig(BaseModel):
    """The parts of LingBot-Depth's `model_config` that decide the features."""

    encoder: DepthEncoderConfig
    remap_depth_in: Literal["log", "linear"] = "log"


class LingBotDepth(nn.Module):
    """LingBot-Depth's encoder, without the heads that predict a refined depth map."""

    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        self.config = weights.config(LingBotDepthConfig)
        if self.config.encoder.img_mask_ratio:
            raise weights.error("its model_config masks image tokens (img_mask_ratio), which is only for training")
        self.encoder = TappedEncoder(weights / "encoder", self.config.encoder)

        backbone = weights / "encoder.backbone"
        embedding = backbone / "depth_patch_embed"
        # The teacher that comes with LingBot-VLA 2 has this other name for the same layer.
        if "depth_mask_patch_embed.proj.weight" in backbone:
            embedding = backbone / "depth_mask_patch_embed"
        self.embed_depth = Linear(embedding / "proj", self.encoder.width, 1, PATCH, PATCH)

    def forward(
        self, images: Images, metres: Float[Tensor, "image rows columns"], hide_holes: bool
    ) -> Float[Tensor, "image 256 width"]:
        """Returns the features of each image's patches, given its depth map.

        With `hide_holes`, nothing attends to a depth patch that has no valid pixel.
        """
        depth = patchify(F.interpolate(metres[:, None], SIZE, mode="nearest"))
        valid = depth.isfinite() & (depth > NEAREST_VALID_METRES)
        if self.config.remap_depth_in == "log":
            depth = depth.log()
        depth = torch.where(valid, depth, 0)

        visible = None
        if hide_holes:
            # Upstream finds holes by their zero, so on the log scale exactly 1 m is a hole too.
            has_depth = (depth != 0) & (depth <= FARTHEST_VISIBLE)
            visible = has_depth.any(dim=-1)

        # Upstream also adds 1 to image tokens and 2 to depth tokens. Every LayerNorm removes that again.
        depth_tokens = self.embed_depth(depth) + self.encoder.embed.positions
        features, _ = self.encoder(images, depth_tokens, visible)
        return features
