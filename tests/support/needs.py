import os

import pytest


def need(available, what):
    """Skip on a developer's machine; in CI, where .ci/run installs everything, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
