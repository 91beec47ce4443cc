"""The smoke test. `scripts/image` runs it inside an image, through the entry point, with a 64 MB /dev/shm.

usage: run.py cpu|cuda|tpu
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import psutil

HERE = Path(__file__).parent
EXAMPLE = "/opt/spawnsafe/multinode.py"
KIND = sys.argv[1]
# Started without a TPU, libtpu would query a cloud metadata server. Here it is neither chosen nor loadable.
WITHOUT_DEVICES = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LIBRARY_PATH": os.devnull,
    "GLOO_SOCKET_IFNAME": "lo",
}


def output_of(*command: str | Path, succeeds: bool = True) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert (done.returncode == 0) == succeeds, f"exit code {done.returncode}\n{done.stdout}"
    return done.stdout


def expect(output: str, text: str, times: int = 1) -> None:
    assert output.count(text) == times, f"expected {text!r} {times} times in:\n{output}"


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def runs_under_tini_as_the_right_user() -> None:
    assert psutil.Process(os.getppid()).name() == "tini"
    assert os.getuid() == (0 if KIND == "tpu" else 1000)
    assert os.access(Path.cwd(), os.W_OK)


def has_no_build_leftovers() -> None:
    patterns = ("source", "wheel", "run/pip/*", "run/wheel/*", "var/lib/apt/lists/*_*", "var/cache/apt/**/*.deb")
    leftovers = [path for pattern in patterns for path in Path("/").glob(pattern)]
    assert not leftovers, leftovers


def doctor_passes() -> None:
    print(output_of("spawnsafe", "doctor"), end="")


def a_lambda_trains_under_torchs_spawn() -> None:
    expect(output_of("python", HERE / "train.py"), "y = 3.00 x + 1.00", times=2)


def the_same_script_fails_without_the_opt_in() -> None:
    assert "local object" in output_of("env", "-u", "SPAWNSAFE", "python", HERE / "train.py", succeeds=False)


def sigterm_ends_all_ranks() -> None:
    # A tini of its own: ending the container's would end every process, whatever spawnsafe did.
    command = ["tini", "-s", "--", "python", str(HERE / "endless.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as tini:
        try:
            assert tini.stdout is not None
            ranks = {psutil.Process(int(tini.stdout.readline())) for _ in range(2)}
            family = psutil.Process(tini.pid).children(recursive=True)
            assert ranks < set(family)
            tini.terminate()
            assert tini.wait(60) == 128 + signal.SIGTERM
            assert not any(map(is_running, ranks)), "as process 1, tini would have cut the ranks short"
            deadline = time.monotonic() + 20
            while left := list(filter(is_running, family)):
                assert time.monotonic() < deadline, f"still running: {left}"
                time.sleep(0.1)
            expect(tini.stdout.read().decode(), "saved", times=2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tini.pid, signal.SIGKILL)


def large_models_and_batches_need_no_shm_size() -> None:
    expect(output_of("python", HERE / "large_model.py"), "the ranks shared the model and read 4 batches")


def the_example_trains() -> None:
    expect(output_of("python", EXAMPLE, *(["--xla"] if KIND == "tpu" else [])), "rank 0 of 1: y = 3.00 x + 1.00")


def torch_is_built_for_cuda() -> None:
    output_of("python", "-c", "import torch; assert torch.version.cuda and torch.distributed.is_nccl_available()")


def libtpu_is_installed() -> None:
    assert any(file.name == "libtpu.so" for file in metadata.files("libtpu") or ())


def a_closure_runs_under_xmp_spawn() -> None:
    expect(output_of("python", HERE / "xla_closure.py"), "42 on xla")


CHECKS = [
    runs_under_tini_as_the_right_user,
    has_no_build_leftovers,
    doctor_passes,
    a_lambda_trains_under_torchs_spawn,
    the_same_script_fails_without_the_opt_in,
    sigterm_ends_all_ranks,
    large_models_and_batches_need_no_shm_size,
    the_example_trains,
    *{"cpu": [], "cuda": [torch_is_built_for_cuda], "tpu": [libtpu_is_installed, a_closure_runs_under_xmp_spawn]}[KIND],
]

if __name__ == "__main__":
    os.environ.update(WITHOUT_DEVICES)
    signal.alarm(1200)
    for check in CHECKS:
        check()
        print("passed:", check.__name__.replace("_", " "))
