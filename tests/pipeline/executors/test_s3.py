import signal
import time

import pytest

from evoscene_pipeline.output import lock
from evoscene_schemas import open_store
from evoscene_schemas.storage.folder import Folder
from testkit import sources
from testkit.commands import build, contents, pipeline, refused
from testkit.hub import sha256
from testkit.s3 import fake_s3
from tests.pipeline.checks import assert_holds

TAKES = [sources.take(4), sources.take(5, 100)]


@pytest.fixture
def out(tmp_path):
    with fake_s3(tmp_path) as bucket:
        yield f"{bucket}/stores/one"


@pytest.fixture
def source(tmp_path):
    return sources.robotwin_classic(tmp_path / "data", TAKES)


def objects(url):
    folder = Folder(url)
    return {path: sha256(folder.read(path)) for path in folder.list()}


@pytest.mark.integration
def test_a_store_in_s3_equals_a_local_one_and_can_be_repaired_and_published(source, out, hub, tmp_path):
    build(source, tmp_path / "local")
    assert_holds(build(source, out), TAKES)
    assert objects(out) == contents(tmp_path / "local")

    Folder(out).write("toy/000/000000.tar", b"cut")
    assert "toy/000/000000.tar has 3 bytes" in pipeline("verify", out, "--repair", fails=True)
    build(source, out)
    assert objects(out) == contents(tmp_path / "local")
    pipeline("publish", out, "lab/store")
    assert_holds(open_store("hf://datasets/lab/store"), TAKES)


@pytest.mark.integration
def test_a_live_writer_keeps_others_out_and_a_dead_one_does_not(source, out, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.3)
    with lock.locked(Folder(out)):
        assert "Another command is writing" in refused(source, out)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
    Folder(out).write(f"{lock.LOCK}/killed", b"")
    assert_holds(build(source, out), TAKES)


def test_a_writer_whose_lease_was_taken_over_is_interrupted(out, monkeypatch, capsys, request):
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a job that a script has put in the background.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)
    with pytest.raises(KeyboardInterrupt), lock.locked(Folder(out)):
        for _ in range(300):
            Folder(out).remove_tree(lock.LOCK)  # Again and again, as a renewal may be under way.
            time.sleep(0.1)
    assert "Another command took" in capsys.readouterr().err


def test_a_key_in_the_address_is_refused_and_not_repeated(source):
    message = refused(source, "s3://name:secret@bucket/store")
    assert "AWS_SECRET_ACCESS_KEY" in message and "secret@" not in message
