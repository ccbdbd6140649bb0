"""What the tests share."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("support.blocks", "support.model_checks")

ROOT = Path(__file__).resolve().parents[2]
