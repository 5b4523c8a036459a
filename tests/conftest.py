import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(tmp_path):
    """Run the real command in a scratch folder, and check its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "trajframe", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, **options)
        assert result.returncode == status, result.stderr
        return result

    return run
