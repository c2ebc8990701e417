"""Named recipes, each as its differences from the paper's."""

from typing import Any

DEFAULT_PRESET = "large"

# Where every size departs from the paper. docs/method.md gives the measured reason for each.
RECIPE: dict[str, Any] = {
    "model.future_scenes": "queried",
    "model.memory": 0.5,
    "model.time_shift": 4.0,
    "data.wrong_priors": 0.25,
    "loss.action_error": "l1",
    "loss.scene_fm": 0.1,
    "loss.outlook": 1.0,
}

_TINY: dict[str, Any] = RECIPE | {
    "steps": 200,
    "init.weights": None,
    "backbone.vision_layers": 2,
    "backbone.vision_width": 32,
    "backbone.vision_mlp": 64,
    "backbone.vision_heads": 2,
    "backbone.vision_full_layers": (),
    "backbone.vocabulary": 256,
    "backbone.layers": 2,
    "backbone.width": 64,
    "backbone.mlp": 128,
    "backbone.heads": 2,
    "backbone.kv_heads": 1,
    "backbone.head_size": 32,
    "backbone.expert_width": 64,
    "backbone.expert_mlp": 128,
    "backbone.state_width": 1,  # Both grow to the robot's.
    "backbone.action_width": 1,
    "model.slots": 4,
    "heads.predictor_layers": 1,
    "heads.decoder_layers": 1,
    "heads.decoder_width": 32,
    "heads.decoder_heads": 1,
    "heads.depth_heads": 1,
    "data.layout": "flat",
    "batch.lanes": 4,
    "batch.unroll": 2,
    "batch.micro_lanes": 64,
    "optimizer.learning_rate": 3e-3,
    "optimizer.warmup": 10,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
    "runtime.compile": False,
    "runtime.readers": 1,
    "checkpoint.every": 100,
    "validation.every": 100,
    "validation.batches": 4,
    "log.every": 1,
}

_SMALL: dict[str, Any] = _TINY | {
    "steps": 1500,
    "backbone.vision_layers": 1,
    "backbone.vision_width": 64,
    "backbone.vision_heads": 4,
    "backbone.heads": 4,
    "backbone.kv_heads": 2,
    "backbone.head_size": 16,
    "model.action_head": "clean",
    "model.spacing": "first",
    "heads.decoder_width": 64,
    "heads.decoder_heads": 2,
    "batch.lanes": 8,
    "batch.unroll": 4,
    "optimizer.learning_rate": 5e-3,
    "optimizer.muon": True,
    "optimizer.schedule": "linear",
    "optimizer.warmup": 30,
    "data.held_out": 0.05,
    "checkpoint.every": 500,
    "validation.every": 500,
    "validation.batches": 16,
    "log.every": 50,
}

_LORA: dict[str, Any] = RECIPE | {
    "steps": None,
    "lora.rank": 16,
    "batch.lanes": 8,
    "optimizer.warmup": 100,
    "optimizer.schedule": "cosine",
    "checkpoint.keep": 2,
    "validation.every": 500,
}

PRESETS: dict[str, dict[str, Any]] = {
    "large": RECIPE,
    "paper": {},
    "ablation-base": {"model.slots": 0},
    "ablation-future": {"model.recurrent": False, "loss.geo": 0},
    "ablation-geo": {"model.recurrent": False},
    "lingbot-vla": {
        "model.slots": 0,
        "loss.action_error": "l1",
        "batch.lanes": 256,
        "batch.unroll": 1,
    },
    "lora": _LORA,
    "small": _SMALL,
    "tiny": _TINY,
}
