"""The project as others install it, in clean environments outside the checkout. Each takes minutes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit import sources
from testkit.commands import build, command
from testkit.paths import REPOSITORY
from testkit.teachers import write_checkpoints

pytestmark = pytest.mark.integration
CONSTRAINTS = f"--constraint {REPOSITORY / 'constraints.txt'}"
UV = f"{command('uv')} pip install --python venv/bin/python"


class Environment:
    def __init__(self, folder, python=sys._base_executable):
        if subprocess.run(
            [command("uv"), "venv", "--seed", "--python", python, folder / "venv"], cwd=folder
        ).returncode:
            pytest.skip(f"uv can neither find nor fetch Python {python}")
        self.folder = folder
        # Compiling every module in advance would double the time.
        self.variables = os.environ | {
            "PATH": f"{folder}/venv/bin:/usr/bin:/bin",
            "PIP_NO_COMPILE": "0",
            "PYTHONPATH": "",
        }

    def run(self, line, cwd=None):
        result = subprocess.run(
            line, shell=True, cwd=cwd or self.folder, env=self.variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def follow_dockerfile(self, name):
        """Runs its pip commands on the files that it would be sent, and then its entry command."""
        text = (REPOSITORY / "docker" / f"{name}.Dockerfile").read_text().replace("\\\n", " ")
        sent = re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
        self.run(f"mkdir {self.folder}/context && cp -r {' '.join(sent)} {self.folder}/context", REPOSITORY)
        self.run(re.search(r"^RUN (pip .*)", text, re.MULTILINE)[1], self.folder / "context")
        self.run("rm -r context")
        assert "Usage" in self.run(" ".join(json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1])))

    def trains(self, store, run):
        self.run(f"evoscene-train {store} --out {run} --preset tiny --steps 3")
        return json.loads(Path(self.folder, run, "metrics.jsonl").read_text().splitlines()[-1])["loss/pred"] > 0


@pytest.fixture
def source(tmp_path):
    return sources.lerobot_v2(tmp_path / "data", [sources.take(4)])


def test_the_pipeline_image_a_wheel_and_a_git_url_each_run_the_main_job(source, tmp_path):
    clean, weights = (
        Environment(tmp_path),
        " ".join(f"--weights {k}={v}" for k, v in write_checkpoints(tmp_path).items()),
    )
    clean.follow_dockerfile("pipeline")
    assert "ray" in clean.run("ray --version")
    clean.run(f"pip wheel --no-deps --wheel-dir wheels {REPOSITORY}")
    for number, where in enumerate(["wheels/*.whl", f"git+file://{REPOSITORY}"]):
        clean.run(f"pip uninstall --yes evoscene && pip install {CONSTRAINTS} {where}")
        clean.run(f"evoscene-pipeline build-teachers {source} --out store{number} {weights}")
        clean.run(f"evoscene-pipeline inspect store{number} --html page.html")
        assert clean.trains(f"store{number}", f"run{number}")


def test_the_trainer_image_trains_and_exports_without_ray(source, tmp_path):
    build(source, tmp_path / "store")
    clean = Environment(tmp_path)
    clean.follow_dockerfile("trainer")
    assert not {"ray", "av", "h5py", "zarr"} & set(clean.run("pip list").split())
    assert clean.trains("store", "run")
    clean.run("evoscene-policy export run policy")


@pytest.mark.parametrize(("numpy", "extra"), [("1.26.4", "[numpy1]"), ("2.2.6", "")])
def test_the_reader_works_beside_openpis_pins_and_holds_arrow_back_only_for_numpy_1(source, tmp_path, numpy, extra):
    store = build(source, tmp_path / "store")
    clean = Environment(tmp_path, "3.11")
    clean.run(f"{UV} '{REPOSITORY}/schemas{extra}' torch==2.7.1 numpy=={numpy} jaxtyping==0.2.36")
    (tmp_path / "read.py").write_text(
        "import evoscene_schemas, numpy, pyarrow, webdataset\n"
        "store = evoscene_schemas.open_store('store')\n"
        "records = webdataset.WebDataset(store.urls(), shardshuffle=False)\n"
        "samples = list(records.compose(evoscene_schemas.to_samples(store)))\n"
        "total = store.sample('data/episode0', 1).targets['toy'].double().sum().item()\n"
        "print(numpy.__version__, pyarrow.__version__, len(samples), total)\n"
    )
    version, arrow, count, total = clean.run("python read.py").split()
    assert (version, count) == (numpy, "4")
    assert (int(arrow.partition(".")[0]) < 26) == bool(extra)
    assert float(total) == pytest.approx(store.sample("data/episode0", 1).targets["toy"].double().sum().item())


def test_the_client_installs_on_python_3_10_without_torch(tmp_path):
    clean = Environment(tmp_path, "3.10")
    clean.run(f"pip install {REPOSITORY}/client")
    installed = {line.partition("==")[0].partition(" ")[0] for line in clean.run("pip freeze").splitlines()}
    assert installed - {"packaging"} == {"evoscene-client", "msgpack", "numpy", "websockets"}  # That comes with pip.
    (tmp_path / "use.py").write_text(
        "import importlib.resources, numpy, evoscene_client\n"
        "from evoscene_client.wire import pack, unpack\n"
        "assert importlib.resources.files(evoscene_client).joinpath('deploy_policy.yml').is_file()\n"
        "print(unpack(pack({'state': numpy.arange(3)}))['state'].sum())\n"
    )
    assert clean.run("python use.py") == "3\n"


def test_a_python_that_ray_lacks_is_refused_before_any_requirement_is_fetched(tmp_path):
    said = Environment(tmp_path, "3.15").run(f"! pip install {REPOSITORY} 2>&1")
    assert "requires a different Python" in said
    assert ">=3.14" in said
    assert "Downloading" not in said
