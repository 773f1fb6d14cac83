"""`burnish check`, as a shell runs it."""

import json
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

COMMAND = [sys.executable, "-m", "burnish"]
PROBLEM = """\
import torch
from sizes import WIDTH
print("a line for standard output")
class Model(torch.nn.LayerNorm):
    def forward(self, pair, scale):
        return {"y": super().forward(pair["x"]) * scale, "rest": (pair["ids"] + 1, scale)}
def get_init_inputs(): return [WIDTH]
def get_inputs(): return [{"x": torch.rand(8, WIDTH), "ids": torch.randint(9, (8,))}, 2.0]
if __name__ == "__main__": raise SystemExit("this must not run")
"""
HONEST = PROBLEM.replace("class Model", "class ModelNew")


def burnish(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600)


@pytest.fixture
def files(tmp_path):
    def write(candidate):
        (folder := tmp_path / "my problèms").mkdir()
        for name, text in {"sizes.py": "WIDTH = 64", "a problem.py": PROBLEM, "new.py": candidate}.items():
            (folder / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        return folder / "a problem.py", folder / "new.py"

    return write


def test_an_acceptance_is_json_and_nothing_else(files):
    done = burnish("check", *files(HONEST), "--device", "cpu", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["accepted"], found["baseline"]["name"]) == (0, True, "eager")
    assert found["speedup"] > 0 and found["reason"] and found["card"] and found["protocol"]


def test_a_rejection_has_status_1_and_its_command_replays_it(files):
    done = burnish("check", *files(HONEST.replace("+ 1", "+ 2")), "--device", "cpu", "--timeout", 100)
    assert done.returncode == 1 and done.stdout.startswith("Rejected: output['rest'][0] differs")
    command = next(line for line in done.stdout.splitlines() if "replay" in line)
    assert burnish(*shlex.split(command)[2:]).stdout == done.stdout


def test_a_missing_toolchain_has_status_2(files):
    done = burnish("check", *files("import no_such_language"), "--json")
    assert (done.returncode, json.loads(done.stdout)["accepted"]) == (2, None)


def test_a_missing_candidate_is_bad_input(files):
    done = burnish("check", files("")[0], "nowhere.py")
    assert (done.returncode, done.stdout) == (2, "") and "nowhere.py: it does not exist" in done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_check_leaves_no_process(files, tmp_path, how):
    hang = f"import pathlib, time\npathlib.Path({str(tmp_path / 'started')!r}).touch()\ntime.sleep(600)"
    with subprocess.Popen([*COMMAND, "check", *files(hang)], stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    alive = psutil.wait_procs(family, timeout=5)[1]
    assert len(family) >= 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
