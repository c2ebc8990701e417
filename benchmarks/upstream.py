"""The authors' own teachers, called as LingBot-VLA calls them.

The folder holds checkouts named Pi3, MoGe, lingbot-depth and utils3d, and may hold their other requirements (SciPy,
OpenCV) in `packages`.
"""

import sys

import torch
from safetensors.torch import load_file


def upstream_teachers(folder, weights):
    """A function from uint8 frames [1, V, 3, 224, 224] to each teacher's features [V, tokens, width], in float32."""
    sys.path += [str(folder / name) for name in ("Pi3", "MoGe", "lingbot-depth", "utils3d", "packages")]
    from mdm.model.v2 import MDMModel
    from moge.model.v2 import MoGeModel
    from pi3.models.pi3 import Pi3

    pi3, trunk = Pi3().eval(), []
    pi3.load_state_dict(load_file(weights["pi3"]))
    pi3.point_decoder.register_forward_pre_hook(lambda _, inputs: trunk.append(inputs[0][:, pi3.patch_start_idx :]))
    moge = MoGeModel.from_pretrained(weights["moge"]).eval()
    depth = MDMModel.from_pretrained(weights["lingbot-depth"]).eval()

    @torch.no_grad()
    def run(frames):
        pixels, common = frames / 255, {"num_tokens": 256, "use_fp16": False}
        pi3(pixels)
        metres = moge.infer(pixels[0], apply_mask=False, **common)["depth"].nan_to_num(0, 0, 0)
        features, _ = depth.infer_feat(pixels[0], metres, enable_depth_mask=False, **common)
        return {"pi3": trunk.pop(), "lingbot-depth": features.flatten(2).mT}

    return run
