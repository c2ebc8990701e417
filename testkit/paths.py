"""Where the files that tests read lie."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
FIXTURES = REPOSITORY / "tests/fixtures"
GOLDENS = REPOSITORY / "testkit/golden"
# Real sample datasets are too large for the repository. The tests that need them are skipped without this folder.
SHARED = Path(os.environ.get("EVOSCENE_TEST_DATA", REPOSITORY.parent / "shared"))
