"""The manifest's `archive` is a hash of texts. If one changes, every existing store unpacks its archives again."""

import shutil
from pathlib import Path

import pytest
import xxhash

from testkit import sources
from testkit.commands import build

DEFAULT_OPTIONS = "((), False, None, None)"
ALL_FLAGS = "--episodes 0-1,5 --camera top=head_camera --keep-unqualified --red-blue keep --removed-episodes drop"
ALL_OPTIONS = "((('top', 'head_camera'),), True, 'keep', 'drop')"


@pytest.mark.parametrize(
    ("suffix", "flags", "selection", "options"),
    [
        ("zip", "", "Selection(spans=())", DEFAULT_OPTIONS),
        ("tar", "--episodes 0", "Selection(spans=(range(0, 1),))", DEFAULT_OPTIONS),
        ("zip", ALL_FLAGS, "Selection(spans=(range(0, 2), range(5, 6)))", ALL_OPTIONS),
    ],
)
def test_the_texts_hashed_into_the_manifest_stay_as_they_are(suffix, flags, selection, options, tmp_path):
    folder = sources.robotwin_classic(tmp_path / "unpacked" / "demo_clean", [sources.take(3)])
    archive = Path(shutil.make_archive(tmp_path / "bell" / "demo_clean", suffix, folder.parent, folder.name))
    store = build(archive, tmp_path / "store", *flags.split())

    data = archive.read_bytes()
    ends = data[: 1 << 20] + data[-(1 << 20) :]
    modified = archive.stat().st_mtime_ns if suffix == "tar" else 0
    text = f"('bell', 'demo_clean.{suffix}') {len(data)} {modified} {selection}"
    contents = xxhash.xxh3_128_hexdigest(ends + text.encode())
    assert store.manifest.sources[0].archive == xxhash.xxh3_128_hexdigest(f"{contents} {options}".encode())
