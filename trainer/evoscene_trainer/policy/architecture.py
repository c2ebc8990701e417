"""The sizes of a policy network."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from evoscene_schemas.format.record import Record

PATCH = 14  # Pixels along a side of a vision patch.
MERGE = 2  # Patches along a side of an image token.
TOKEN_PIXELS = PATCH * MERGE

# What the expert outputs. LingBot-VLA's weights give the velocity. A small expert that starts from
# nothing learns the clean actions far sooner, since it then need not pass the noise through.
ActionHead = Literal["velocity", "clean"]
# How the expert makes the future scenes. The paper denoises them beside the actions, which read
# them. Queried scenes come from learned tokens that read the actions, and that no action reads.
SceneHead = Literal["denoised", "queried"]


class Backbone(Record):
    """The sizes of Qwen2.5-VL and of the action expert. The defaults are LingBot-VLA 4B's."""

    vision_layers: PositiveInt = 32
    vision_width: PositiveInt = 1280
    vision_mlp: PositiveInt = 3420
    vision_heads: PositiveInt = 16
    vision_full_layers: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)  # The others attend within windows.
    vocabulary: PositiveInt = 151936
    # The expert has the language model's depth and heads, since it reads that model's keys.
    layers: PositiveInt = 36
    width: PositiveInt = 2048
    mlp: PositiveInt = 11008
    heads: PositiveInt = 16
    kv_heads: PositiveInt = 2
    head_size: PositiveInt = 128
    expert_width: PositiveInt = 768
    expert_mlp: PositiveInt = 2752
    state_width: PositiveInt = 75
    action_width: PositiveInt = 75
    prompt_gap: NonNegativeInt = 0  # Positions per view that the -depth weights expect before the prompt.

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.vision_width % (4 * self.vision_heads):
            raise ValueError(f"vision_width ({self.vision_width}) must be a multiple of 4 x vision_heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_size % 2 or self.expert_width % 2:
            raise ValueError("head_size and expert_width must be even")
        if any(layer >= self.vision_layers for layer in self.vision_full_layers):
            raise ValueError(f"vision_full_layers must all be below vision_layers ({self.vision_layers})")
        return self


class Architecture(Record):
    """The sizes of a whole policy: the backbone, the scene tokens, and one robot's cameras and chunks."""

    backbone: Backbone
    views: PositiveInt
    image_size: PositiveInt  # What the vision tower sees: a multiple of TOKEN_PIXELS.
    horizon: PositiveInt  # Actions in one predicted chunk.
    key_frames: tuple[PositiveInt, ...]  # How many steps ahead each future scene lies.
    spacing: PositiveInt  # Steps from one chunk to the next.
    slots: NonNegativeInt  # Tokens for each view and each scene. With none, this is plain LingBot-VLA.
    bank_size: PositiveInt  # Learned rows, which are pooled into the observation slots.
    recurrent: bool  # Whether a chunk hands its scene to the next one.
    euler_steps: PositiveInt = 10
    action_head: ActionHead = "velocity"
    time_shift: PositiveFloat = 1.0  # Above 1, the flow's times lie nearer to pure noise.
    future_scenes: SceneHead = "denoised"
    predicts_change: bool = False  # Whether a future scene is the scene now plus the expert's output.
    memory_width: NonNegativeInt = 0  # The channels of each slot that are its memory; see memory.py.
    has_outlook: bool = False  # See outlook.py.
    shares_chunk: bool = False  # Whether each of the expert's tokens starts with the whole noisy chunk.

    @property
    def tokens_per_view(self) -> int:
        """The number of tokens that the vision tower makes of one image."""
        return (self.image_size // TOKEN_PIXELS) ** 2

    @property
    def scene_tokens(self) -> int:
        """The number of tokens in all future scenes together."""
        return len(self.key_frames) * self.slots

    @property
    def suffix_tokens(self) -> int:
        """The number of tokens that the expert processes: the state, the future scenes and the actions."""
        return 1 + self.scene_tokens + self.horizon

    def prefix_tokens(self, prompt_length: int) -> int:
        """Counts the tokens of the images, their observation slots and the prompt."""
        return self.views * (self.tokens_per_view + self.slots) + prompt_length

    @property
    def scene_size(self) -> tuple[int, int]:
        """The tensor shape of one scene."""
        return self.slots, self.backbone.width

    @property
    def flow_sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tensor shapes of one chunk's noise: for its actions, and for the scenes that are denoised."""
        noisy_scenes = len(self.key_frames) if self.future_scenes == "denoised" else 0
        return (self.horizon, self.backbone.action_width), (noisy_scenes, *self.scene_size)

    def needs_scene_tokens(self, euler_step: int) -> bool:
        """Tells whether a step of sampling, counted from 1, has scene tokens.

        No action reads a queried scene, so only the last step needs one.
        """
        return self.future_scenes == "denoised" or euler_step == self.euler_steps
