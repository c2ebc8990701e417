"""The training settings of the demo and the benchmark.

They go on top of the `tiny` preset, and let it learn from nothing in minutes on one core.
docs/closed-loop.md gives the reason for each setting.
"""

KEY_FRAMES = "4,8"
_SHARED: dict[str, object] = {
    "data.state": "joint_action/right_arm,joint_action/right_gripper",
    "data.action": "next/joint_action/right_arm,next/joint_action/right_gripper",
    "init.embedding_scale": 0.2,
    "backbone.vision_layers": 1,
    "backbone.heads": 4,
    "backbone.kv_heads": 2,
    "backbone.head_size": 16,
    "model.action_head": "clean",
    "model.key_frames": KEY_FRAMES,
    "model.spacing": 4,
    "loss.times": "euler",
    "loss.act_fm": 6,
    "loss.scene_fm": 0.2,
    "batch.lanes": 12,
    "batch.unroll": 3,
    "optimizer.muon": True,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 30,
    "checkpoint.every": 250,
    "validation.every": 1000,
}
# The settings for each task. A policy learns to read its prior at flow time 1, which is pure noise,
# and to choose one of two routes at the times after it.
TRAINING = {
    "memory": _SHARED | {"model.euler_steps": 2, "loss.pure_noise": 0.4},
    "visible": _SHARED | {"model.euler_steps": 20, "loss.act_fm": 200},
}
