"""`--gpus`, and a cluster whose GPU nodes are scaled to zero. The tests stand in for its autoscaler."""

import json
import subprocess
import sys
import time

import pytest

from testkit.commands import build, contents, refused
from testkit.paths import REPOSITORY
from tests.pipeline.executors.test_ray import PATIENCE, SLOW, episodes, family, nodes, pipeline_command, started

PENDING_BUNDLES = """
import json, ray, sys
ray.init(sys.argv[1])
groups = ray.util.placement_group_table().values()
print(json.dumps([bundle for group in groups if group["state"] == "PENDING" for bundle in group["bundles"].values()]))
"""


def finished(*arguments):
    return subprocess.run(arguments, cwd=REPOSITORY, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.slow
def test_a_cluster_without_gpus_uses_its_cpus_only_when_told_to(tmp_path):
    source, out = episodes(tmp_path / "data", 1), tmp_path / "store"
    with nodes(tmp_path, 0) as cluster:
        command = pipeline_command(source, out, *SLOW, "--ray-address", cluster.address)
        result = finished(*command)
        assert result.returncode == 1 and "shows no GPU. Pass --gpus N" in result.stderr
        assert not list(out.rglob("*.tar"))
        result = finished(*command, "--gpus", "0")
        assert result.returncode == 0 and "1 CPUs and 0 GPUs" in result.stderr


@pytest.mark.slow
def test_gpus_are_requested_and_waited_for(tmp_path):
    source, out, log = episodes(tmp_path / "data", 2), tmp_path / "store", tmp_path / "log"
    build(source, tmp_path / "clean", *SLOW)
    with nodes(tmp_path, 0) as cluster:
        command = pipeline_command(source, out, *SLOW, "--ray-address", cluster.address, "--gpus", 2)
        with started(command, log) as driver:
            while "Requested 2 GPUs; the cluster has 0" not in log.read_text():
                assert driver.poll() is None, log.read_text()
                time.sleep(0.1)
            demand = finished(sys.executable, "-c", PENDING_BUNDLES, cluster.address).stdout
            (bundles,) = [line for line in demand.splitlines() if line.startswith("[")]  # Ray adds lines of its own.
            assert json.loads(bundles) == [{"GPU": 1}] * 2
            assert not list(out.rglob("*.tar"))
            cluster.stdin.write("add one\n" * 2)
            assert driver.wait(PATIENCE) == 0, log.read_text()
            family(cluster)
    assert "Working on 3 nodes with 3 CPUs and 2 GPUs" in log.read_text()
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.slow
def test_one_machine_does_not_wait_for_gpus_that_it_lacks(tmp_path):
    result = finished(*pipeline_command(episodes(tmp_path / "data", 1), tmp_path / "store", *SLOW, "--gpus", 99))
    assert result.returncode == 1 and "--gpus 99 asks for more than" in result.stderr


@pytest.mark.parametrize(("count", "message"), [(-1, "0 or more"), (1, "--gpus needs Ray")])
def test_a_count_that_cannot_be_obeyed_is_refused(count, message, tmp_path):
    assert message in refused(episodes(tmp_path / "data", 1), tmp_path / "store", "--gpus", count)
