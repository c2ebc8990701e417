"""What a command costs, start-up included."""

import subprocess
import sys
from typing import NamedTuple

from testkit.commands import command
from testkit.paths import REPOSITORY

# A process inherits its parent's peak of memory, so a fresh small one starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # Its children's too.
    gigabytes: float  # The peak of its largest process, with the files that it has mapped.


def cost_of(name, *arguments):
    words = [sys.executable, "-c", _LAUNCHER, command(name), *map(str, arguments)]
    done = subprocess.run(words, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(*map(float, done.stdout.split()))
