import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from evoscene_schemas import codec
from evoscene_schemas.format.packing import NO_FEATURES, Packing
from testkit.paths import REPOSITORY


def transformer_like(*shape):
    """Channels with very unequal means and spreads, and a few tokens far larger than the rest."""
    torch.manual_seed(0)
    features = torch.randn(shape) * torch.randn(shape[-1]).mul(0.7).exp() + torch.randn(shape[-1])
    features[..., 3] = features[..., 3] * 10 + 300
    features[..., 1, :] *= 3
    return features


def relative_error(features, decoded):
    return ((decoded - features).norm() / (features - features.mean(-2, keepdim=True)).norm()).item()


@pytest.mark.parametrize(("name", "bound"), [("int8", 0.012), ("int4", 0.11), ("bf16", 0.01), ("fp32", 0)])
@pytest.mark.parametrize(("tokens", "width"), [(256, 2048), (15, 77)])
def test_error_stays_within_the_codecs_bound(name, bound, tokens, width):
    features, packing = transformer_like(2, 3, tokens, width), Packing(name, 3, tokens, width)
    decoded = codec.decode(codec.encode(features, packing), packing)
    assert decoded.dtype == torch.float32
    assert relative_error(features, decoded) <= bound
    error, norm = codec.squared_error(features, decoded).sum(0)
    assert (error / norm).sqrt().item() == pytest.approx(relative_error(features, decoded), rel=1e-3)


def test_a_large_offset_costs_no_precision():
    features, packing = torch.randn(1, 256, 128) + 5000, Packing("int8", 1, 256, 128)
    assert relative_error(features, codec.decode(codec.encode(features, packing), packing)) < 0.012


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_constant_features_and_empty_rows_decode_exactly(name):
    packing = Packing(name, 2, 4, 10)
    features = torch.arange(10.0).expand(2, 4, 10)
    torch.testing.assert_close(codec.decode(codec.encode(features, packing), packing), features, rtol=0, atol=1e-12)
    assert not codec.decode(torch.zeros(packing.row_bytes, dtype=torch.uint8), packing).any()


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_members_are_safetensors_that_decode_by_the_documented_formula(name):
    features, packing = transformer_like(3, 16, 128), Packing(name, 3, 16, 128)
    packed = codec.encode(features, packing)
    stored = safetensors.torch.load(packing.header + bytes(packed[len(packing.header) : packing.member_bytes].numpy()))
    if name == "int4":
        levels = torch.cat([stored["codes"] % 16, stored["codes"] // 16], -1)
        assert levels.unique().tolist() == list(range(16))
        standard = ((levels - 7.5) * stored["scale"].float()).flatten(-2)
    else:
        standard = stored["codes"] * stored["scale"].float()
    torch.testing.assert_close(standard * stored["spread"].float() + stored["mean"], codec.decode(packed, packing))
    assert safetensors.torch.load(NO_FEATURES) == {}


@pytest.mark.parametrize(("name", "smaller"), [("int8", 5.8), ("int4", 10)])
def test_a_frame_is_smaller_than_a_self_contained_bf16_sample(name, smaller):
    self_contained = 2 * 3 * 256 * (4 * 2048 + 1024)
    assert self_contained / sum(Packing(name, 3, 256, width).member_bytes + 1024 for width in (2048, 1024)) >= smaller


def test_encoding_and_decoding_never_read_a_value_back():
    packing = Packing("int4", 3, 16, 100)
    assert codec.decode(codec.encode(torch.empty(2, 3, 16, 100, device="meta"), packing), packing).shape[-1] == 100


@pytest.mark.integration
def test_a_new_codec_needs_only_one_module_and_one_entry(tmp_path):
    package = shutil.copytree(REPOSITORY / "schemas/evoscene_schemas", tmp_path / "evoscene_schemas")
    shutil.copy(package / "codec/bf16.py", package / "codec/fp16.py")
    table = package / "format/packing.py"
    entry = '"fp16": {"features": ("F16", "view token width")},'
    table.write_text(table.read_text().replace("CODECS = {", "CODECS = {" + entry))
    script = """
import sys, typing
from evoscene_schemas.format.manifest import Column
from evoscene_schemas.format.packing import Packing

assert "fp16" in typing.get_args(Column.model_fields["codec"].annotation)
packing = Packing("fp16", 2, 4, 10)
assert packing.member_bytes == len(packing.header) + 2 * 80
assert "torch" not in sys.modules

import torch
from evoscene_schemas import codec

features = torch.randn(3, 2, 4, 10)
assert torch.equal(codec.decode(codec.encode(features, packing), packing), features.half().float())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
