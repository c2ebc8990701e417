"""Runs `evoscene-pipeline` as a user would."""

import hashlib
import sys
from pathlib import Path

from typer.testing import CliRunner

from evoscene_pipeline.cli import app
from evoscene_schemas import open_store

TOY = "testkit.toy_teachers:Toy"


def command(name):
    return str(Path(sys.executable).with_name(name))


def pipeline(*arguments, fails=False):
    """In this process. Gives all that the command printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == int(fails), result.output
    assert "Traceback" not in result.output
    return result.output


def build_arguments(sources, out, *flags):
    """With a toy teacher and small images, unless the flags say otherwise."""
    flags = [str(flag) for flag in flags]
    teacher = [] if "--teacher" in flags else ["--teacher", TOY]
    size = [] if "--image-size" in flags else ["--image-size", "48"]
    sources = sources if isinstance(sources, list) else [sources]
    return ["build-teachers", *map(str, sources), "--out", str(out), *teacher, *size, *flags]


def try_build(sources, out, *flags, fails=False):
    return pipeline(*build_arguments(sources, out, *flags), "--no-ray", fails=fails)


def build(sources, out, *flags):
    try_build(sources, out, *flags)
    return open_store(out)


def refused(sources, out, *flags):
    return try_build(sources, out, *flags, fails=True)


def contents(folder):
    """A hash of each file, to compare two stores byte for byte."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def stamps(folder):
    """Changes when a tar is written again, even with the same bytes."""
    return {str(p.relative_to(folder)): (p.stat().st_ino, p.stat().st_mtime_ns) for p in Path(folder).rglob("*.tar")}


def flip_bit(path, position, bit=2):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1 << bit
    Path(path).write_bytes(data)


def weight_flags(weights):
    return [part for network, path in weights.items() for part in ("--weights", f"{network}={path}")]
