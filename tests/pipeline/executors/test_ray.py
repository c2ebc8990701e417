"""The real command in processes of its own, on a private Ray or on a two-node cluster, all on loopback."""

import ipaddress
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from evoscene_pipeline.executors.ray_cluster import loopback_environment
from evoscene_schemas import open_store
from testkit import sources
from testkit.commands import build, build_arguments, command, contents, pipeline
from testkit.hub import sha256
from testkit.paths import REPOSITORY
from testkit.s3 import fake_s3

SLOW = ("--teacher", "testkit.toy_teachers:Slow", "--key-frames", "1,2", "--shard-size", 0.1)
PATIENCE = 600
OWN_TEACHER = """
import torch
from evoscene_teachers import Teacher

class Stripes(Teacher):
    input_size, grid, width, licence = 36, (2, 3), 24, "MIT"

    def encode(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images.flatten(0, 1), (8, 6)).view(*images.shape[:2], 24, 6).mT
"""
WITHOUT_THE_PIPELINE = """
import sys
sys.modules.update(dict.fromkeys(["evoscene_teachers", "evoscene_pipeline", "ray", "av", "h5py", "zarr"]))
from evoscene_trainer.cli import app
app()
"""
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
head, *others = map(int, sys.argv[1:])
cluster = Cluster(initialize_head=True, head_node_args={**node, "num_gpus": head, "include_dashboard": False})
added = [cluster.add_node(**node, num_gpus=gpus) for gpus in others]
print("address", cluster.address, flush=True)
for line in sys.stdin:
    if line.startswith("lose"):
        cluster.remove_node(added.pop(), allow_graceful=False)
    else:
        added.append(cluster.add_node(**node, num_gpus=1))
cluster.shutdown()
"""


@contextmanager
def started(arguments, log, **options):
    """Afterwards ends whatever is left of the process and of the descendants that `family` has seen."""
    with log.open("ab") as output:
        process = psutil.Popen(arguments, **{"cwd": REPOSITORY, "stdout": output, "stderr": output, **options})
    process.seen = {process}
    try:
        yield process
    finally:
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


def family(process):
    with suppress(psutil.NoSuchProcess):
        process.seen |= set(process.children(recursive=True))
    return process.seen


def workers(process):
    found = []
    for member in family(process):
        with suppress(psutil.Error):
            found += [member] * ("MapWorker" in " ".join(member.cmdline()))
    return found


def wait_for_progress(process, out, column="slow"):
    """False if the command ended first."""

    def receipts():
        return len(list(out.glob(f".evoscene-build/receipts/{column}/*")))

    before, deadline = receipts(), time.monotonic() + PATIENCE
    while receipts() == before and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return process.poll() is None


def survivors(process):
    """Those of its family that are still running after a fair time to end."""
    _, alive = psutil.wait_procs(process.seen, timeout=30)
    return [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]


def pipeline_command(*arguments):
    return [command("evoscene-pipeline"), *build_arguments(*arguments)]


def episodes(folder, count):
    return sources.robotwin_classic(folder, [sources.take(14, 20 * number) for number in range(count)])


@pytest.mark.integration
def test_an_own_teacher_builds_through_a_quiet_private_ray_and_trains_without_the_pipeline(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_TEACHER)
    (tmp_path / "home").mkdir()
    sources.robotwin_classic(tmp_path / "data", [sources.take(12), sources.take(9, 100)])
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmsg", "-o", "calls"]
    arguments = pipeline_command("data", "store", "--teacher", "mine:Stripes", "--key-frames", "2,4")
    environment = os.environ | {"HOME": str(tmp_path / "home")}
    traced = tracing * bool(shutil.which("strace"))
    result = subprocess.run([*traced, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = list(filter(str.strip, result.stderr.splitlines()))
    about_the_data = r"note: |State \(|Action \(|  \d+(-\d+)? "
    about_the_work = r"\d+ of \d+ shards|Working on 1 node|building: |No frame has"
    assert [line for line in lines if not re.match(f"{about_the_data}|{about_the_work}", line)] == []
    assert "21/21 frames" in lines[-1] and "frames/s" in lines[-1] and "left" in lines[-1]
    assert not list((tmp_path / "home").iterdir())
    if traced:
        calls = (tmp_path / "calls").read_text()
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses

    store = open_store(tmp_path / "store")
    assert store.sample(store.episodes[0].name, 0).targets["stripes"].shape == (3, 3, 6, 24)
    training = [sys.executable, "-c", WITHOUT_THE_PIPELINE, "store", "--out", "run", "--preset", "tiny", "--steps", "2"]
    subprocess.run(training, cwd=tmp_path, check=True)
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert all(last[f"loss/{term}"] > 0 for term in ("act_fm", "geo", "rep", "pred", "scene_fm"))


@pytest.mark.parametrize("plan", ["wd", pytest.param("wwwd" * 5, marks=pytest.mark.slow)])
@pytest.mark.integration
def test_killed_workers_and_drivers_leave_the_same_store(plan, tmp_path):
    source, out, chance = episodes(tmp_path / "data", 4 + 3 * len(plan)), tmp_path / "store", random.Random(0)
    build(source, tmp_path / "clean", *SLOW)
    for kills in plan.split("d")[:-1]:
        with started(pipeline_command(source, out, *SLOW), tmp_path / "log") as driver:
            for victim in f"{kills}d":
                # Decoding runs far ahead, so kills that waited only for the teacher would never meet it.
                stage = "slow" if any(out.glob("frames/*/*")) or len(plan) == 2 else "frames"
                assert wait_for_progress(driver, out, stage), (tmp_path / "log").read_text()
                time.sleep(chance.uniform(0, 0.3))
                family(driver)
                (driver if victim == "d" else chance.choice(workers(driver))).kill()
            driver.wait()
    assert not (out / "manifest.json").exists()
    assert "raylet" not in (tmp_path / "log").read_text()
    build(source, out, *SLOW)
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.slow
def test_a_shard_that_keeps_killing_its_worker_is_named(tmp_path):
    takes = [sources.take(14), sources.take(14)]
    takes[1].images[5] = 255
    source = sources.robotwin_classic(tmp_path / "task" / "demo", takes)
    arguments = pipeline_command(source, tmp_path / "store", *SLOW[2:], "--teacher", "testkit.toy_teachers:Crashing")
    result = subprocess.run(arguments, cwd=REPOSITORY, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Shard 2 (task/demo/episode1) killed its worker 3 times" in result.stderr


@contextmanager
def nodes(tmp_path, *gpus):
    """One for each count of pretend GPUs, so that the build schedules its teachers as it would on real ones."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with loopback_environment() as home:
        options = {"env": os.environ | {"RAY_TMPDIR": str(home)}, **pipes}
        with started([sys.executable, "-c", CLUSTER, *map(str, gpus)], tmp_path / "cluster.log", **options) as cluster:
            cluster.address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
            family(cluster)
            yield cluster


@pytest.mark.slow
def test_the_loss_of_a_node_leaves_the_same_store(tmp_path):
    source, out = episodes(tmp_path / "data", 40), tmp_path / "store"
    build(source, tmp_path / "clean", *SLOW)
    with nodes(tmp_path, 1, 1) as cluster:
        environment = os.environ | {"RAY_ADDRESS": cluster.address}
        with started(pipeline_command(source, out, *SLOW), tmp_path / "log", env=environment) as driver:
            while len(list(out.glob("slow/*/*"))) < 6:
                assert wait_for_progress(driver, out), (tmp_path / "log").read_text()
            family(cluster)
            cluster.stdin.write("lose one\n")
            assert driver.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "Working on 2 nodes with 2 CPUs and 2 GPUs" in (tmp_path / "log").read_text()
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.slow
def test_a_cluster_writes_to_s3(tmp_path):
    source = episodes(tmp_path / "data", 4)
    build(source, tmp_path / "clean", *SLOW)
    with fake_s3(tmp_path) as bucket, nodes(tmp_path, 1, 1) as cluster:
        arguments = pipeline_command(source, f"{bucket}/store", *SLOW, "--ray-address", cluster.address)
        subprocess.run(arguments, cwd=REPOSITORY, check=True, timeout=PATIENCE)
        folder = open_store(f"{bucket}/store").folder
        assert {path: sha256(folder.read(path)) for path in folder.list()} == contents(tmp_path / "clean")


def test_an_unreachable_cluster_is_reported_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        arguments = build_arguments(episodes(tmp_path / "data", 1), tmp_path / "store", "--ray-address", address)
        assert f"Cannot use the Ray cluster at {address}" in pipeline(*arguments, fails=True)
