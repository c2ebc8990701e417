"""Marks that several test files use."""

import pytest

from testkit.paths import SHARED

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="EVOSCENE_TEST_DATA names no folder of real sample files")
