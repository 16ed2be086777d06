"""A user's harness, which test_sandbox_image.py starts in the sealed world: SCENARIO KEYWORDS_AS_JSON."""

import asyncio
import json
import sys

import egressguard


def sh(box, script, **options):
    done = box.exec(["sh", "-ec", script], **options)
    assert done.returncode == 0, done
    return done.stdout


def day(keywords):
    with egressguard.Sandbox(allow=["a.lab.test", "b.lab.test"], verify=True, **keywords) as box:
        assert sh(box, "ls -A; id -u; command -v python3 || :") == "0\n"
        box.write("in/file", "text")
        done = box.exec(
            ["sh", "-c", 'cat - file; echo "$A" >&2; exit 3'], input="in ", cwd="in", env={"A": "1\n2"}
        )
        assert (done.returncode, done.stdout, done.stderr) == (3, "in text", "1\n2\n"), done

        sh(box, "(until [ -e go ]; do sleep 0.05; done; head -c 3000000 /dev/zero; touch wrote; sleep 901) &")
        sh(box, "touch go; until [ -e wrote ]; do sleep 0.05; done", timeout=60)
        assert box.exec(["sh", "-c", "(setsid env -i sleep 902 &); sleep 903"], timeout=1).timed_out
        running = sh(box, "cat /proc/[0-9]*/cmdline || :")
        assert [f"sleep\0{number}" in running for number in (901, 902, 903)] == [True, False, False]

        sh(box, f"ln -s {__file__} link")
        try:
            raise AssertionError(box.read("link"))
        except FileNotFoundError:
            pass

        fetch = "for host in a b; do curl -sf --noproxy '*' https://$host.lab.test/ || echo refused; done"
        print(sh(box, fetch), end="")
        box.restrict(allow=["a.lab.test"])
        print(sh(box, fetch), end="")
        assert [each.host for each in box.refusals()] == ["b.lab.test"]
        sh(box, "mkdir -m 700 roots; touch roots/file")
        print("waiting", flush=True)
        sys.stdin.read()


def self_check(keywords):
    from egressguard.inspect_ai import Config
    from tests.inspect_checks import failed_checks

    print(asyncio.run(failed_checks(Config(**keywords))))


if __name__ == "__main__":
    {"day": day, "self_check": self_check}[sys.argv[1]](json.loads(sys.argv[2]))
