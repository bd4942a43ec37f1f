import shutil
import sys

import pytest

from support import processes


@pytest.mark.skipif(
    not (shutil.which("ip") and processes.can_isolate()), reason="It needs network namespaces."
)
def test_a_federation_lives_through_a_year_and_no_site_is_restarted(tmp_path):
    done = processes.run(sys.executable, processes.ROOT / "tests/support/a_year.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
