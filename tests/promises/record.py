"""Writes interface.json and stored/ with the code of a release: python -m tests.promises.record RELEASE_CHECKOUT

What it wrote is a promise. When a test here fails, mend the product, and do not record again.
"""

import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(release))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        import agent_r1
        import recipes

        assert all(Path(package.__file__).is_relative_to(release) for package in (agent_r1, recipes))
        from tests.promises import record_interface, record_runs

        record_runs.record(Path.cwd())
        record_interface.record(Path.cwd())
