"""The first commands of docs/fleets.md, as printed, with real curl."""

import re
import subprocess

from tests.lab.guard import ROOT, clean_environment
from tests.lab.lab import HELLO
from tests.lab.programs import need


def test_the_recipe_works(lab, tmp_path):
    need("curl")
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/fleets.md").read_text(), re.DOTALL)[1]
    script = "trap 'kill $!; wait' EXIT\n" + recipe
    environment = clean_environment(tmp_path, CURL_CA_BUNDLE=lab.pki.file)
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, timeout=100
    )
    assert HELLO in done.stdout, done.stderr
