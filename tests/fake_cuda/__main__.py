"""Runs Python on a simulated GPU: python -m tests.fake_cuda -m ftcli doctor. FAKE_GPUS=2 gives it two."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fake_cuda import build_stub, environment

with tempfile.TemporaryDirectory() as folder:
    variables = environment(build_stub(Path(folder)), gpus=int(os.environ.get("FAKE_GPUS", 1)))
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=variables).returncode)
