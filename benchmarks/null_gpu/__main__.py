"""Runs any command on the stand-in: python -m benchmarks.null_gpu evoscene-train STORE --out RUN"""

import os
import sys

from benchmarks.null_gpu import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
