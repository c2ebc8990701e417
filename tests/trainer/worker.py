"""`evoscene-train` as one rank, watched from inside.

It cannot import what a slim install lacks. It leaves RUN.rank<N>.json with the rows that it read and its count of
FSDP's collectives. With KILL_AT=<step|write|commit>:N it sends itself signal 9 at the Nth such moment.
"""

import json
import os
import signal
import sys
from pathlib import Path

ABSENT = ("evoscene_teachers", "evoscene_pipeline", "ray", "av", "h5py", "zarr", "webdataset", "torchvision")


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: (action(*arguments), original(*arguments, **options))[1])


def main():
    sys.modules.update(dict.fromkeys(ABSENT))
    from evoscene_schemas.store import Store
    from evoscene_trainer import checkpoint, cli, learner

    seen = {"rows": [], "gathers": [], "reductions": [], "moments": []}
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
        if len(seen["moments"]) == int(nth):
            if moment == "write":
                os.truncate(arguments[0], 1000)
            os.kill(os.getpid(), int(os.environ.get("SIGNAL", signal.SIGKILL)))

    places = {
        "step": (learner.Learner, "step"),
        "write": (checkpoint, "file_checksum"),
        "commit": (checkpoint, "sweep"),
    }
    before(*places[moment], count)
    try:
        cli.app()
    finally:
        Path(f"{sys.argv[sys.argv.index('--out') + 1]}.rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
