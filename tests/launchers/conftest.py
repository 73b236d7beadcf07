import os
import re
import shutil
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).with_name("script.py"))
DIGITS = (sys.executable, "-m", "distctx.examples.digits", "--epochs=6")


def need(program, ready=True):
    if not (shutil.which(program) and ready):
        reason = f"needs a working {program}; .ci/run sets one up"
        (pytest.fail if os.environ.get("DISTCTX_TEST_LAUNCHERS") else pytest.skip)(reason)


def assert_trained(output, size):
    assert not re.search(r"digits\.py:\d+: \w*Warning", output), output
    found = re.findall(r"accuracy ([\d.]+)% on 360", output)
    assert len(found) == 1 and float(found[0]) >= 97 and f"world size {size};" in output, output
