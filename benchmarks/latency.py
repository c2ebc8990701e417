"""One chunk, from three camera frames on the host to actions on the host."""

from functools import partial

import numpy as np
import torch

from benchmarks.rig import camera_frames
from benchmarks.rows import Row, alternate, fastest, relative_error
from benchmarks.upstream.policy import UpstreamPolicy, their_precision
from evoscene_schemas.format.images import resize_image
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.inference import Engine, Inputs
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.prompt import byte_tokenizer, encode_prompts
from evoscene_trainer.serving.loading import prepare_engine
from evoscene_trainer.training.model import build, initialise
from evoscene_trainer.training.new_run import plan_run
from evoscene_trainer.weights.pretrained import Pretrained

TEXT = "stack the bowls"
HALF_PRECISION_LIMIT = 0.05
TOKENIZER = byte_tokenizer()


def rows(rig):
    cameras = camera_frames(320)
    large, _, check = _served(rig, "large", cameras, "error-actions-large")
    yield check
    (seconds,) = alternate(large, rounds=rig.by_size(21, 1))
    yield Row.of_costs("latency-large", 1000 * seconds, None, "ms/chunk", "the recipe of the `large` preset")
    del large  # Its weights make room for the next.
    yield from _paper_rows(rig, cameras)


def _served(rig, preset, cameras, check_name):
    """A call that takes one chunk as a server does, the policy's spec, and a check against plain fp32."""
    network, spec = _seeded_network(rig, preset)
    state = np.array(spec.state.centre)

    def two_chunks(policy):
        """Normalised. The second stands on a carried prior."""
        return spec.action.pack(np.array([policy.act(cameras, state, TEXT) for _ in range(2)]), 75)

    exact = two_chunks(Policy(Engine(network), spec, TOKENIZER))
    policy = Policy(prepare_engine(network, half_precision=True, compile=True), spec, TOKENIZER)
    error = relative_error(two_chunks(policy), exact)
    check = Row.of_check(check_name, error, HALF_PRECISION_LIMIT, "relative error", "bf16, compiled and recorded")
    return partial(policy.act, cameras, state, TEXT), spec, check


def _paper_rows(rig, cameras):
    our_chunk, spec, check = _served(rig, "paper", cameras, "error-actions")
    yield check

    note, theirs = "", None
    if rig.upstream:
        upstream = UpstreamPolicy(rig, spec.architecture)
        yield _agreement(rig, upstream, cameras)
        upstream.model.bfloat16().eval()
        upstream.compile()

        @torch.no_grad()
        @their_precision()
        def their_chunk(stance):
            with torch.compiler.set_stance(stance):
                upstream.model.sample_actions(*upstream.observation(*_observation(cameras), torch.bfloat16)).cpu()

        stances = {"uncompiled": "force_eager", "compiled": "default"}
        how, theirs = fastest({name: partial(their_chunk, stance) for name, stance in stances.items()})
        note = f"upstream {how or 'did not run'}"
    ours, theirs = alternate(our_chunk, theirs, rounds=rig.by_size(21, 1))
    yield Row.of_costs("latency-gpu", 1000 * ours, theirs and 1000 * theirs, "ms/chunk", note)


def _seeded_network(rig, preset, settings=None):
    config, ranks = rig.config(preset, settings), DistContext(rig.device)
    pretrained = Pretrained(config.init.weights, rig.policy_weights())
    record = plan_run(Corpus(rig.training_stores(), config), config, pretrained, TOKENIZER)
    model = build(record, ranks)
    initialise(model, pretrained, config.seed, ranks)
    return model.policy.requires_grad_(False), record.policy


def _observation(cameras):
    images = np.stack([resize_image(image, 224, "stretch") for image in cameras.values()])
    input_ids, token_mask = map(torch.from_numpy, encode_prompts(TOKENIZER, [TEXT]))
    return torch.from_numpy(images).movedim(-1, 1)[None], input_ids, token_mask, torch.zeros(1, 75)


@torch.no_grad()
def _agreement(rig, upstream, cameras):
    """Without the slots, the two are the same function. Upstream's vision attention is bf16 even in fp32."""
    network, spec = _seeded_network(rig, "paper", {"model.slots": 0})
    seen = _observation(cameras)
    with rig.device:
        images, input_ids, token_mask, state = (tensor.to(rig.device) for tensor in seen)
        noise = Flow(*(torch.randn(1, *size) for size in spec.architecture.flow_sizes))
        has_view, action_mask, is_chain_start = (torch.ones(size, dtype=torch.bool) for size in ((1, 3), 75, 1))
    present = Presence(has_view, token_mask)
    ours = Engine(network)(
        Inputs(images.movedim(2, -1), input_ids, present, state, action_mask, is_chain_start, noise.scene[:, 0], noise)
    )
    theirs = upstream.model.sample_actions(*upstream.observation(*seen, torch.float32), noise=noise.actions.clone())
    error = relative_error(ours.clean.actions, theirs)
    return Row.of_check("actions-agree", error, 0.02, "relative error", "with upstream, both in fp32 and with no slots")
