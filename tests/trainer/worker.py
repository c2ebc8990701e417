"""`evoscene-train` as one rank, watched from inside.

It cannot import what a slim install lacks. It leaves RUN.rank<N>.json with the rows that it read and its count of
FSDP's collectives. With KILL_AT=<step|write|commit>:N it sends itself signal 9 at the Nth such moment.
With ACCIDENT=<a key of ACCIDENTS>, that happens instead.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

ABSENT = ("evoscene_teachers", "evoscene_pipeline", "ray", "av", "h5py", "zarr", "webdataset", "torchvision")


def fill_disk(run, store):
    from evoscene_trainer.runs import checkpoint

    def full(*_):
        raise OSError(28, os.strerror(28))

    checkpoint.save_file = full


def block_logs(run, store):
    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    (run / "pictures").touch()
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl.partial").mkdir()
    from evoscene_trainer.monitoring.log import Log

    before(Log, "close", lambda _: (run / "metrics.jsonl.partial").rmdir())


ACCIDENTS = {
    "full disk": fill_disk,
    "blocked logs": block_logs,
    "store away": lambda run, store: store.rename(store.with_name("away")),
}


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: (action(*arguments), original(*arguments, **options))[1])


def main():
    sys.modules.update(dict.fromkeys(ABSENT))
    from evoscene_schemas.reader.store import Store
    from evoscene_trainer import cli
    from evoscene_trainer.monitoring import metrics
    from evoscene_trainer.runs import checkpoint
    from evoscene_trainer.training import state

    seen = {"rows": [], "gathers": [], "reductions": [], "moments": [], "finished": []}
    before(metrics.Metrics, "add", lambda _, report: seen["finished"].append(report.step.number))
    out = Path(sys.argv[sys.argv.index("--out") + 1])
    before(Store, "read_images", lambda store, row, _: seen["rows"].append([str(store.folder), int(row)]))
    if os.environ["WORLD_SIZE"] != "1":
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group

        before(_fsdp_param_group, "foreach_all_gather", lambda *_: seen["gathers"].append(1))
        before(_fsdp_param_group, "foreach_reduce", lambda *_: seen["reductions"].append(1))
    if backend := os.environ.get("COMPILE_BACKEND"):
        from functools import partial

        import torch

        torch.compile = partial(torch.compile, backend=backend)

    moment, _, nth = os.environ.get("KILL_AT", "step:0").partition(":")

    def count(*arguments):
        seen["moments"].append(1)
        if len(seen["moments"]) == int(nth) and "ACCIDENT" in os.environ:
            ACCIDENTS[os.environ["ACCIDENT"]](out, Path(sys.argv[1]))
        elif len(seen["moments"]) == int(nth):
            if moment == "write":
                os.truncate(arguments[0], 1000)
            os.kill(os.getpid(), int(os.environ.get("SIGNAL", signal.SIGKILL)))

    places = {
        "step": (state.TrainState, "step"),
        "write": (checkpoint, "file_checksum"),
        "commit": (checkpoint, "sweep"),
    }
    before(*places[moment], count)
    try:
        cli.app()
    finally:
        Path(f"{out}.rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
