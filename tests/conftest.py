import io
import os
import subprocess
import sys
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from trajframe.cli import app
from trajframe.errors import use_flags

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def run_in_this_process(arguments):
    """What the command would give in a process of its own, which saves two seconds. This one is left as it was."""
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        patch.object(sys, "path", sys.path[:]),
        patch.dict(os.environ),
        warnings.catch_warnings(),
    ):
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)
        warnings.showwarning = lambda *warning: sys.stderr.write(warnings.formatwarning(*warning[:4]))
        try:
            with pytest.raises(SystemExit) as ended:
                app.run(arguments)
        finally:
            use_flags({})
    return subprocess.CompletedProcess(arguments, ended.value.code or 0, stdout.getvalue(), stderr.getvalue())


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
