"""Which module may import which, and what the packages declare."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "schemas/evoscene_schemas": (),
    "teachers/evoscene_teachers": ("evoscene_schemas",),
    "pipeline/evoscene_pipeline": ("evoscene_schemas", "evoscene_teachers"),
    "trainer/evoscene_trainer": ("evoscene_schemas", "evoscene_client"),
    "client/evoscene_client": (),
    "demo/evoscene_demo": (
        "evoscene_schemas.errors",
        "evoscene_schemas.utils",
        "evoscene_client",
        "evoscene_teachers",
        "evoscene_trainer.rollout.meta_world",
        "evoscene_trainer.rollout.extra",
    ),
}
# Each part of a package may import only the parts before it.
ORDER = {
    "schemas/evoscene_schemas": "_torch_compat errors text utils format codec pca storage reader writer devices "
    "commands",
    "pipeline/evoscene_pipeline": "utils config sources output plan stages executors tools doctor build dry_run cli",
    "trainer/evoscene_trainer": "policy distributed config objective runs weights data training monitoring "
    "calibration serving evaluation rollout train cli policy_cli __main__",
}
MOST_TOP_MODULES = 8


def imports_of(path):
    """Also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif (
            isinstance(node, ast.ImportFrom) and not node.level
        ):  # Only the client, which may be copied, has relative ones.
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        yield from imports_of(path)


def import_graph(folder):
    """For each module of a package, the modules of that package that it imports."""
    package, paths = ROOT / folder, {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in paths.items():
        named = {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        graph[module] = named & paths.keys()
    return graph


@pytest.mark.parametrize("folder", ORDER)
def test_imports_go_in_one_direction(folder):
    order = ORDER[folder].split()
    upward = [
        f"{module} imports {imported}"
        for module, all_imported in import_graph(folder).items()
        for imported in all_imported
        if "." in module and order.index(imported.split(".")[1]) > order.index(module.split(".")[1])
    ]
    assert upward == []


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_no_modules_import_each_other_in_a_circle(folder):
    graph = import_graph(folder)
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_package_has_few_modules_at_its_top(folder):
    assert len(list((ROOT / folder).glob("*.py"))) <= MOST_TOP_MODULES


def test_tests_use_benchmarks_and_both_use_the_testkit():
    for folder, above in {"benchmarks": {"tests"}, "testkit": {"tests", "benchmarks"}}.items():
        assert not {name.partition(".")[0] for name in imports(folder)} & above


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_private_parts_of_pytorch_are_used_in_one_place(folder):
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|^\s*from torch\S* import _[A-Za-z]", re.MULTILINE)
    users = {path.name for path in (ROOT / folder).rglob("*.py") if private.search(path.read_text(encoding="utf-8"))}
    assert users <= {"_torch_compat.py"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(folder):
    allowed = (folder.partition("/")[2].replace("/", "."), *MAY_IMPORT[folder])
    found = set(imports(folder))
    assert found
    assert not {name for name in found if name.startswith("evoscene") and not name.startswith(allowed)}


@pytest.mark.parametrize("folder", ["schemas", "teachers", "trainer", "client"])
def test_only_the_pipeline_needs_ray_and_the_source_formats(folder):
    assert not {name.partition(".")[0] for name in imports(folder)} & {"ray", "av", "h5py", "zarr"}


@pytest.mark.parametrize("command", ["pipeline.cli", "trainer.cli", "trainer.policy_cli", "demo.cli"])
def test_help_imports_nothing_heavy(command):
    heavy = {"torch", "ray", "numpy", "pyarrow", "pydantic", "av", "h5py", "PIL", "matplotlib"}
    code = f"import sys, evoscene_{command}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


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
    simulator = names(project["project"]["optional-dependencies"]["metaworld"])
    assert plain | simulator | names(groups["dev"]) <= names((ROOT / "constraints.txt").read_text().splitlines())


def test_one_python_version_is_named_everywhere():
    version = (ROOT / ".python-version").read_text().strip()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].startswith(
        f">={version},"
    )
    for path in (ROOT / "docker").iterdir():
        assert f"FROM python:{version}-" in path.read_text()
