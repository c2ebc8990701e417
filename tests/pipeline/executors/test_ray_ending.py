"""What is left when the real command, or one of its processes, is ended from outside."""

import os
import signal
import subprocess
import sys

import pytest

from testkit.commands import build, contents
from testkit.paths import REPOSITORY
from tests.pipeline.executors.test_ray import (
    PATIENCE,
    SLOW,
    episodes,
    family,
    pipeline_command,
    started,
    survivors,
    wait_for_progress,
)

# A worker changes its folder first thing. The first worker of each stage dies there.
DIES_AT_THE_START = """
import os, signal, sys

def hook(event, _):
    if event == "os.chdir" and sys._getframe(1).f_code.co_filename.endswith("ray_workers.py"):
        mark = os.path.join(os.path.dirname(__file__), sys._getframe(1).f_locals["stage"] + ".died")
        if not os.path.exists(mark):
            open(mark, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(hook)
"""
BUSY_WORKERS = """
import os, time
from evoscene_pipeline.utils import parallel

def work(_):
    os.write(1, b"working\\n")
    time.sleep(600)

parallel.cpu_count = lambda: 2
list(parallel.map_in_processes(work, range(2), 1))
"""


@pytest.mark.parametrize("whole_group", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.integration
def test_sigterm_ends_a_build_cleanly(whole_group, tmp_path):
    source, out, log = episodes(tmp_path / "data", 20), tmp_path / "store", tmp_path / "log"
    with started(pipeline_command(source, out, *SLOW), log, start_new_session=True) as driver:
        assert wait_for_progress(driver, out), log.read_text()
        family(driver)
        (os.killpg if whole_group else os.kill)(driver.pid, signal.SIGTERM)
        assert driver.wait(PATIENCE) == 143, log.read_text()
        assert not survivors(driver)
    assert not any(word in log.read_text() for word in ("Traceback", "SIGABRT", "***", "Stack")), log.read_text()
    assert not (out / "manifest.json").exists() and not (out / ".evoscene-build/lock").exists()


@pytest.mark.slow
def test_a_worker_that_dies_while_it_starts_is_replaced(tmp_path):
    source = episodes(tmp_path / "data", 2)
    build(source, tmp_path / "clean", *SLOW)
    (tmp_path / "sitecustomize.py").write_text(DIES_AT_THE_START)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    arguments = pipeline_command(source, tmp_path / "store", *SLOW)
    subprocess.run(arguments, cwd=REPOSITORY, env=environment, check=True, timeout=PATIENCE)
    assert {path.stem for path in tmp_path.glob("*.died")} == {"frames", "teacher"}
    assert contents(tmp_path / "store") == contents(tmp_path / "clean")


def test_the_workers_that_check_episodes_end_with_a_killed_build(tmp_path):
    with started([sys.executable, "-c", BUSY_WORKERS], tmp_path / "log", stdout=subprocess.PIPE) as driver:
        assert [driver.stdout.readline() for _ in range(2)] == [b"working\n"] * 2
        assert len(family(driver)) == 3
        driver.kill()
        assert not survivors(driver)
