"""Which package may import which."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "schemas/evoscene_schemas": (),
    "teachers/evoscene_teachers": ("evoscene_schemas",),
    "pipeline/evoscene_pipeline": ("evoscene_schemas", "evoscene_teachers"),
    "trainer/evoscene_trainer": ("evoscene_schemas", "evoscene_client"),
    "trainer/evoscene_trainer/policy": ("evoscene_schemas",),
    "client/evoscene_client": (),
    "demo/evoscene_demo": ("evoscene_schemas.errors", "evoscene_client", "evoscene_teachers"),
}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(folder):
    allowed = (folder.partition("/")[2].replace("/", "."), *MAY_IMPORT[folder])
    found = set(imports(folder))
    assert found
    assert not {name for name in found if name.startswith("evoscene") and not name.startswith(allowed)}


@pytest.mark.parametrize("folder", ["schemas", "teachers", "trainer", "client"])
def test_only_the_pipeline_needs_ray_and_the_source_formats(folder):
    assert not {name.partition(".")[0] for name in imports(folder)} & {"ray", "av", "h5py", "zarr"}


def test_every_requirement_is_pinned_and_the_slim_installs_are_parts_of_the_plain_one():
    def names(requirements):
        found = (re.match(r"[\w.-]+", line)[0] for line in requirements if isinstance(line, str) and line[:1].isalpha())
        return {name.lower().replace("_", "-") for name in found}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    plain, groups = names(project["project"]["dependencies"]), project["dependency-groups"]
    parts = [tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in ("client", "schemas")]
    assert names(groups["trainer"] + parts[0]["dependencies"] + parts[1]["dependencies"]) <= plain
    assert {part["version"] for part in parts} == {project["project"]["version"]}
    assert not {name for name in plain if name.startswith("evoscene")}, "those names are not published"
    assert plain | names(groups["dev"]) <= names((ROOT / "constraints.txt").read_text().splitlines())


def test_one_python_version_is_named_everywhere():
    version = (ROOT / ".python-version").read_text().strip()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].startswith(
        f">={version},"
    )
    for path in (ROOT / "docker").iterdir():
        assert f"FROM python:{version}-" in path.read_text()
