"""Every setting of a run. The defaults are the paper's recipe; docs/training.md describes each one."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from evoscene_schemas.format.mixing import Mix
from evoscene_schemas.format.record import Record
from evoscene_schemas.storage.cache import DEFAULT_GIGABYTES
from evoscene_trainer.policy.architecture import TOKEN_PIXELS, ActionHead, Backbone, SceneHead
from evoscene_trainer.policy.normalisation import Layout

Normalisation = Literal["bounds_99", "meanstd", "minmax"]
# Whose activations the backward pass computes again: none (False), the vision tower's, those of all the passes that
# take a whole micro-batch at once, or every block's (True).
Recompute = bool | Literal["vision", "batched"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _split_commas(value: object) -> object:
    """Lets a list be written 15,35,50."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value


def _as_number(value: object) -> object:
    """Lets a whole number be written 2e4."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d", value):
        return Decimal(value)
    return value


Commas = BeforeValidator(_split_commas)
Steps = Annotated[PositiveInt, BeforeValidator(_as_number)]
# These change how long, how fast or how closely watched a run is, and not what it learns from.
FREE_TO_CHANGE = ("steps", "epochs", "batch.micro_lanes", "runtime", "cache", "checkpoint", "validation", "log")
# Runs of format 1 that have these settings go on with them. A new run refuses them.
RETIRED = ("init.embedding_scale", "loss.times", "loss.pure_noise")


def is_among(key: str, keys_or_sections: Collection[str]) -> bool:
    """Tells whether a dotted key, or the section that it is in, is listed."""
    return key in keys_or_sections or key.partition(".")[0] in keys_or_sections


class Section(Record):
    """A group of settings."""

    model_config = ConfigDict(allow_inf_nan=False)


class InitConfig(Section):
    """Where the first weights come from."""

    weights: str | None = "robbyant/lingbot-vla-4b"  # A Hub id or a path. With None, `backbone` starts from nothing.
    tokenizer: str | None = None  # None is the weights' own, or else Qwen's. With no weights, one token per byte.
    statistics: str = "source"  # Those that came with the weights; or "new", or the path of a LingBot-VLA file.
    embedding_scale: PositiveFloat = 1.0  # Retired. It has no effect on a run that has begun.
    # What a checkpoint's shapes cannot tell. These hold for every released Qwen2.5-VL and LingBot-VLA.
    head_size: PositiveInt = Backbone().head_size
    vision_heads: PositiveInt = Backbone().vision_heads
    vision_full_layers: Annotated[tuple[NonNegativeInt, ...], Commas] = Backbone().vision_full_layers


class ModelConfig(Section):
    """The scene tokens and the chunks. None takes the store's value."""

    slots: NonNegativeInt = 16
    recurrent: bool = True
    horizon: PositiveInt | None = None
    key_frames: Annotated[tuple[PositiveInt, ...], Field(min_length=1), Commas] | None = None
    spacing: PositiveInt | Literal["first"] | None = None  # None is the horizon, and first is the first key frame.
    image_size: Annotated[int, Field(gt=0, multiple_of=TOKEN_PIXELS)] | None = None
    euler_steps: PositiveInt = 10
    action_head: ActionHead = "velocity"
    time_shift: PositiveFloat = 1.0
    future_scenes: SceneHead = "denoised"
    memory: Fraction = 0.0  # The share of a scene's channels.


class HeadsConfig(Section):
    """The sizes of the modules that only training uses."""

    predictor_layers: PositiveInt = 2
    decoder_layers: PositiveInt = 2
    decoder_width: PositiveInt = 512
    decoder_heads: PositiveInt = 8
    depth_heads: PositiveInt = 4
    depth_head_size: PositiveInt = 32


class DataConfig(Section):
    """What is read from the stores, and how it is prepared. None takes the store's default."""

    state: Annotated[tuple[str, ...], Field(min_length=1), Commas] | None = None
    action: Annotated[tuple[str, ...], Field(min_length=1), Commas] | None = None
    instruction: str | None = None
    teacher_3d: str | None = None
    teacher_depth: str | None = None
    relative_actions: bool = False
    normalisation: Normalisation = "bounds_99"
    layout: Layout = "arms"
    weights: Annotated[tuple[PositiveFloat, ...], Commas] | None = None  # Each store's share; None goes by size.
    window: PositiveInt | None = None  # Shards in play. None is all of them, or as many as suit the cache.
    held_out: Fraction = 0.01
    source_splits: bool = True  # Whether the episodes of a source's test or validation split are held out.
    mix: Annotated[tuple[Mix, ...], Commas] = ()  # What the stores may differ in.
    colour_jitter: Fraction = 0.0
    wrong_priors: Fraction = 0.0  # The share of chains that start on the prior of the lane's last chain.


class BatchConfig(Section):
    """The global batch, which is `unroll` consecutive chunks of each of `lanes` lanes."""

    lanes: PositiveInt = 64
    unroll: PositiveInt = 4
    # The most lanes on a device at once. It changes memory and speed, not the result. None is as many as fit.
    micro_lanes: PositiveInt | None = None

    @property
    def chunks(self) -> int:
        return self.lanes * self.unroll


class LossConfig(Section):
    """The weight of each term, and how the action loss is formed."""

    act_fm: PositiveFloat = 1.0
    geo: NonNegativeFloat = 0.04
    rep: NonNegativeFloat = 0.10
    pred: NonNegativeFloat = 0.10
    scene_fm: NonNegativeFloat = 0.01
    outlook: NonNegativeFloat = 0.0
    action_error: Literal["squared", "l1"] = "squared"
    times: Literal["continuous", "euler"] = "continuous"  # Retired. Trains only the times that sampling visits.
    pure_noise: Fraction = 0.0  # Retired. The share of chunks whose flow time is 1.


class OptimizerConfig(Section):
    """AdamW, its schedule, and Muon."""

    learning_rate: PositiveFloat = 1e-4
    warmup: Annotated[NonNegativeInt, BeforeValidator(_as_number)] = 0
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    betas: Annotated[tuple[Fraction, Fraction], Commas] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat = 1.0
    muon: bool = False  # For the hidden matrices, on one device. AdamW keeps the other weights.


class LoraConfig(Section):
    """Low-rank adapters on a frozen VLM."""

    rank: NonNegativeInt = 0  # With 0, all weights train.
    alpha: PositiveInt = 32


class RuntimeConfig(Section):
    """How the run uses this machine."""

    device: Literal["cuda", "cpu"] = "cuda"
    precision: Literal["bf16", "fp32"] = "bf16"
    compile: bool = True
    recompute: Recompute | None = None  # None is as little as fits.
    readers: PositiveInt = 8  # Threads per rank.
    peak_tflops: PositiveFloat | None = None  # Of one device; None looks it up by name.


class CacheConfig(Section):
    """The local cache of remote shards."""

    folder: str | None = None  # None is EVOSCENE_CACHE, or ~/.cache/evoscene.
    gigabytes: PositiveFloat = DEFAULT_GIGABYTES
    local_stores: bool = False  # Remote ones always go through it.


class CheckpointConfig(Section):
    """How often the run saves, and how many checkpoints it keeps."""

    every: Steps = 500
    keep: PositiveInt = 3


class ValidationConfig(Section):
    """How often the run validates, and on how many steps."""

    every: Steps = 1000
    batches: PositiveInt = 8


class LogConfig(Section):
    """How often the run logs, and to which tracker."""

    every: Steps = 10
    tracker: Literal["wandb", "trackio"] | None = None
    project: str = "evoscene"  # In that tracker.


class Config(Section):
    """All settings of a run."""

    seed: NonNegativeInt = 0
    steps: Steps | None = 20_000  # With None, `epochs` decides.
    epochs: PositiveFloat = 5.0
    init: InitConfig = InitConfig()
    backbone: Backbone = Backbone()
    model: ModelConfig = ModelConfig()
    heads: HeadsConfig = HeadsConfig()
    data: DataConfig = DataConfig()
    batch: BatchConfig = BatchConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    cache: CacheConfig = CacheConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    log: LogConfig = LogConfig()

    def flat(self) -> dict[str, Any]:
        """Returns the settings by dotted key, as `--set` names them."""
        flat: dict[str, Any] = {}
        for name, value in self.model_dump().items():
            if isinstance(value, dict):
                flat |= {f"{name}.{key}": setting for key, setting in value.items()}
            else:
                flat[name] = value
        return flat
