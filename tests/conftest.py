import subprocess
import sys
from contextlib import chdir

import pytest
from hypothesis import HealthCheck, settings

from tests.running import run_in_this_process

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(tmp_path):
    """Run a command in a scratch folder, and check its exit status.

    It gets a process of its own if there are options for `subprocess.run`, such as `env`.
    """

    def run(*arguments, status=0, **options):
        words = [str(argument) for argument in arguments]
        with chdir(tmp_path):
            if options:
                command = [sys.executable, "-m", "trajframe", *words]
                result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
            else:
                result = run_in_this_process(words)
        assert result.returncode == status, result.stderr
        return result

    return run
