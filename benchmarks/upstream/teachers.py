"""The authors' own teachers, called as LingBot-VLA calls them."""

import sys

import torch
from safetensors.torch import load_file


def upstream_teachers(rig):
    """A function from uint8 frames [B, V, 3, 224, 224] to each teacher's features [B, V, tokens, width]."""
    sys.path += [str(rig.upstream / name) for name in ("Pi3", "MoGe", "lingbot-depth", "utils3d", "packages")]
    from mdm.model.v2 import MDMModel
    from moge.model.v2 import MoGeModel
    from pi3.models.pi3 import Pi3

    weights, trunk = rig.teacher_weights(), []
    with rig.device:
        pi3 = Pi3().eval()
    pi3.load_state_dict(load_file(weights["pi3"]))
    pi3.point_decoder.register_forward_pre_hook(lambda _, inputs: trunk.append(inputs[0][:, pi3.patch_start_idx :]))
    moge = MoGeModel.from_pretrained(weights["moge"]).to(rig.device).eval()
    depth = MDMModel.from_pretrained(weights["lingbot-depth"]).to(rig.device).eval()

    @torch.no_grad()
    def run(frames, half=False, pi3_passes=1):
        pixels, common = frames.to(rig.device, non_blocking=True) / 255, {"num_tokens": 256, "use_fp16": half}
        for _ in range(pi3_passes):
            trunk.clear()
            with torch.autocast(rig.device.type, torch.bfloat16, half):
                pi3(pixels)
        views = pixels.flatten(0, 1)
        metres = moge.infer(views, apply_mask=False, **common)["depth"].nan_to_num(0, 0, 0)
        features, _ = depth.infer_feat(views, metres, enable_depth_mask=False, **common)
        found = {"pi3": trunk.pop(), "lingbot-depth": features.flatten(2).mT}
        return {name: values.unflatten(0, frames.shape[:2]) for name, values in found.items()}

    return run
