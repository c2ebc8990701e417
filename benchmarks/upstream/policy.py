"""The authors' LingBot-VLA, with stand-ins for what it imports and a benchmark can do without."""

import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from evoscene_trainer.policy.layers import rotate
from evoscene_trainer.policy.vision import PIXEL_MEAN, PIXEL_STD

PROMPT_TOKENS = 24  # The shorter of its two recipes.
PACKAGE = "lingbotvla.models.vla.pi0"


class UpstreamPolicy:
    def __init__(self, rig, arch):
        self.device, self.code = rig.device, _import(rig.upstream)
        with rig.device:
            self.model = _construct(self.code, arch)
        weights = load_file(rig.policy_weights() / "model.safetensors")
        self.model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
        self.towers = self.model.qwenvl_with_expert

    def compile(self):
        """Its recipe compiles the whole model, which takes far longer than this for the same repeated blocks."""
        vlm = self.towers.qwenvl
        for block in (*vlm.visual.blocks, *vlm.model.layers, *self.towers.qwen_expert.model.layers):
            block.forward = _compiled(block.forward)
        for name in ("apply_rope", "our_eager_attention_forward", "flex_attention_forward"):
            setattr(self.code, name, _compiled(getattr(self.code, name)))
        self.attend("eager")

    def attend(self, kind):
        self.towers.config.attention_implementation = kind
        self.towers.attention_interface = self.towers.get_attention_interface()

    def observation(self, images, input_ids, token_mask, state, dtype):
        """The first five arguments of its methods, from uint8 images [B, V, 3, 224, 224] and tensors on the host."""
        assert not token_mask[:, PROMPT_TOKENS:].any()
        mean, std = (
            255 * torch.tensor(values, device=self.device)[:, None, None] for values in (PIXEL_MEAN, PIXEL_STD)
        )
        cells = ((images.to(self.device) - mean) / std).unflatten(4, (8, 2, 14)).unflatten(3, (8, 2, 14))
        once = cells.permute(0, 1, 3, 6, 4, 7, 2, 5, 8).flatten(7).flatten(2, 5)
        patches = torch.stack([once, once], dim=-2).flatten(3).to(dtype)
        others = (
            torch.ones(images.shape[:2], dtype=torch.bool),
            input_ids[:, :PROMPT_TOKENS],
            token_mask[:, :PROMPT_TOKENS],
        )
        return patches, *(tensor.to(self.device) for tensor in others), state.to(self.device, dtype)


@contextmanager
def their_precision():
    """Its policy turns TF32 on for the whole process."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _compiled(function):
    return torch.compile(function, dynamic=False, recompile_limit=64)


def _import(folder):
    sys.path.insert(0, str(folder / "packages"))  # It needs an older transformers than ours.
    lerobot = "lerobot.common.policies"
    absent = {
        "ipdb": {},
        f"{lerobot}.pi0.configuration_pi0": {"PI0Config": object},
        f"{lerobot}.pretrained": {"PreTrainedPolicy": torch.nn.Module},
        # The real one imports the whole training framework.
        "lingbotvla.models": {"__path__": [str(folder / "lingbot-vla/lingbotvla/models")]},
    }
    for name, contents in absent.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
    sys.path.append(str(folder / "lingbot-vla"))
    vision = import_module(f"{PACKAGE}.qwenvl_in_vla")
    if not vision.is_flash_attn_available():
        vision.flash_attn_varlen_func = _equal_windows_attention
        vision.apply_rotary_emb = lambda x, cos, sin: rotate(x, cos[:, None], sin[:, None])
    return import_module(f"{PACKAGE}.modeling_lingbot_vla")


def _equal_windows_attention(q, k, v, _starts, _key_starts, length, _key_length):
    """PyTorch's own flash attention serves, since all windows of a 224 px image are equal."""
    q, k, v = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def _construct(code, arch):
    from transformers import PreTrainedModel, Qwen2_5_VLConfig, Qwen2Config
    from transformers.modeling_utils import no_init_weights

    sizes = arch.backbone
    common = {"num_hidden_layers": sizes.layers, "num_attention_heads": sizes.heads, "head_dim": sizes.head_size}
    common |= {"num_key_value_heads": sizes.kv_heads, "vocab_size": sizes.vocabulary, "rms_norm_eps": 1e-6}
    vision = {"depth": sizes.vision_layers, "hidden_size": sizes.vision_width, "num_heads": sizes.vision_heads}
    vision |= {"intermediate_size": sizes.vision_mlp, "out_hidden_size": sizes.width}
    vision |= {"fullatt_block_indexes": sizes.vision_full_layers}
    vlm = Qwen2_5_VLConfig(hidden_size=sizes.width, intermediate_size=sizes.mlp, vision_config=vision, **common)
    expert = Qwen2Config(hidden_size=sizes.expert_width, intermediate_size=sizes.expert_mlp, **common)
    settings = SimpleNamespace(
        **dict.fromkeys(["freeze_vision_encoder", "train_expert_only", "enable_expert_vision"], False),
        **dict.fromkeys(["train_state_proj", "adanorm_time", "old_adanorm", "use_cache"], True),
        **dict.fromkeys(["tokenizer_path", "expert_vision_type"]),
        attention_implementation="eager",
        max_state_dim=sizes.state_width,
        max_action_dim=sizes.action_width,
        n_action_steps=arch.horizon,
        num_steps=arch.euler_steps,
    )

    def use_flash(config, **_):
        config._attn_implementation = "flash_attention_2"
        return config

    with (
        no_init_weights(),
        patch.object(PreTrainedModel, "_autoset_attn_implementation", staticmethod(use_flash)),
        patch.object(code, "AutoConfig", SimpleNamespace(from_pretrained=lambda _: vlm)),
        patch.object(code, "CONFIG_MAPPING", {"qwen2_5_vl": lambda **_: vlm, "qwen2": lambda **_: expert}),
    ):
        model = code.FlowMatching(settings)
    del model.qwenvl_with_expert.qwenvl.lm_head, model.qwenvl_with_expert.qwen_expert.lm_head
    return model.float()
