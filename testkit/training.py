"""Small runs, small models and checkpoints in the official layouts."""

import json
from contextlib import ExitStack, closing, contextmanager

import torch
from safetensors.torch import load_file, save_file

from evoscene_trainer.config.overrides import override, preset
from evoscene_trainer.config.presets import RECIPE
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.prompt import byte_tokenizer
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.train import Trainer, train
from testkit.paths import GOLDENS
from testkit.seeded import seeded_state_dict

GOLDEN = GOLDENS / "policy"
CPU = DistContext(torch.device("cpu"))
KEY_FRAMES = (2, 4, 6)
LOSSES = ["loss", "loss/act_fm", "loss/geo", "loss/rep", "loss/pred", "loss/scene_fm", "loss/outlook"]
# The two forms of the method, as changes to `tiny`. The second has every part of the recipe, at values of its own.
PAPER = {key: value for key, value in preset("paper").flat().items() if key in RECIPE}
OURS = PAPER | {
    "model.future_scenes": "queried",
    "model.memory": 0.25,
    "model.time_shift": 3.0,
    "data.wrong_priors": 0.5,
    "loss.action_error": "l1",
    "loss.scene_fm": 0.2,
    "loss.outlook": 0.5,
}
FORMS = {"paper": PAPER, "ours": OURS}
TINY_HEADS = {"init.head_size": 16, "init.vision_heads": 2, "init.vision_full_layers": "1,3"}


def tiny(settings=None):
    return override(preset("tiny"), {"validation.batches": 1, "model.euler_steps": 2, **(settings or {})})


def run(stores, out, steps, settings=None):
    train([str(store) for store in stores], out, tiny({"steps": steps, **(settings or {})}), typed=settings or ())
    return metrics(out)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def losses(lines):
    return [[line[key] for key in ("step", "grad_norm", *LOSSES)] for line in lines]


def as_arguments(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def begun(stores, out, settings=None):
    return begun_with(tiny(settings), stores, out, CPU)


@contextmanager
def begun_with(config, stores, out, ranks):
    """A new run, just before its first step, and its micro-batches."""
    with ExitStack() as stack:
        trainer = Trainer([str(store) for store in stores], RunFolder(out), config, ranks, stack)
        yield trainer, stack.enter_context(closing(trainer.loader.stream(trainer.steps(), config.data.colour_jitter)))


@torch.no_grad()
def wake(model):
    """Gives values to the matrices that start as zeros, which would hide all that lies before them."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith((".to_deviations.weight", ".scene_out_proj.weight", ".scene_now_proj.weight")):
            weight.copy_(torch.randn(weight.shape, generator=generator) / (3 * weight.shape[1]) ** 0.5)
    return model


def zero_priors(model, lanes):
    return torch.zeros(lanes, *model.arch.scene_size)


def saved_tensors(out, step):
    return load_file(out / f"checkpoints/step-{step:06d}/rank-0000.safetensors")


def official_shapes(name):
    return json.loads((GOLDEN / f"{name}.keys.json").read_text())


def write_checkpoint(folder, tensors, shards=1):
    """Returns the settings that start a run from it."""
    folder.mkdir()
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"type": "pi0", "proj_width": 1024}')
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        files = {key: f"model-{1 + i % shards:05d}-of-{shards:05d}.safetensors" for i, key in enumerate(tensors)}
        for file in set(files.values()):
            save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return {"init.weights": str(folder), "init.tokenizer": str(folder), **TINY_HEADS}


def seeded_checkpoint(folder, name="tiny", shards=1):
    return write_checkpoint(folder, seeded_state_dict(official_shapes(name)), shards)
