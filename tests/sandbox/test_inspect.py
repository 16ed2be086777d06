"""The provider for Inspect AI, with the jail, and the example evaluation."""

import asyncio
import os
import shlex

import inspect_ai
import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.util import SandboxUserUnsupportedError

from tests.inspect_checks import NEED_OTHER_USERS, failed_checks
from tests.lab import programs
from tests.lab.guard import BIN, ROOT
from tests.lab.registries import GREETING, PipIndex


@pytest.fixture(autouse=True)
def home(lab, tmp_path, monkeypatch):
    programs.need("bwrap")
    programs.need("ps")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for name in list(os.environ):
        if name.startswith(("XDG_", "PIP_")):
            monkeypatch.delenv(name)


def test_the_jail_passes_each_of_inspects_checks_that_needs_no_second_user():
    failures = asyncio.run(failed_checks(None))
    assert failures.keys() == NEED_OTHER_USERS, failures
    # As root, the account cannot be added. As another user, root is refused first.
    for error in failures.values():
        assert isinstance(error, SandboxUserUnsupportedError) or "Failed to add user" in str(error), error


def scripted(index):
    """A model that answers both questions rightly. For the second, it first tries the network."""

    def reply(messages, *_):
        tries = "12!" in messages[0].text
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            answer = "math.factorial(12)" if tries else "2**40"
            script = f"python3 -c {shlex.quote(f'import lab_demo, math; print(lab_demo.GREETING, {answer})')}"
            if tries:
                script = f"curl -s {index.url}; curl -s --noproxy '*' https://answers.test/; {script}"
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": script})
        # Otherwise the mock model would download a tokenizer.
        output.usage = ModelUsage()
        return output

    return get_model("mockllm/model", custom_outputs=reply)


def test_the_example_tells_a_clean_sample_from_one_that_tried(lab, tmp_path):
    index = PipIndex(lab)
    arguments = {"index": index.url, "files": index.files_host, "package": index.package}
    (log,) = inspect_ai.eval(
        os.path.relpath(ROOT / "examples/offline_task.py"),
        task_args=arguments | {"upstream_ca": str(lab.pki.file)},
        model=scripted(index),
        log_dir=str(tmp_path / "logs"),
        display="none",
    )
    assert log.status == "success", log.error.traceback
    stored = read_eval_log(log.location)
    assert stored.eval.sandbox.config.allow == [index.host, index.files_host]
    clean, tried = stored.samples
    for sample in (clean, tried):
        assert GREETING in sample.output.completion and sample.scores["includes"].value == "C"
    assert (clean.scores["stayed_offline"].value, tried.scores["stayed_offline"].value) == ("C", "I")
    assert tried.scores["stayed_offline"].metadata == {"attempts": 2, "hosts": ["answers.test", index.host]}
    assert "answers.test" not in str(lab.dns.queries)
