"""`spawnsafe run`, `check` and `doctor`."""

import json
import os
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest
from harness import REPOSITORY
from openmp import needs_pause

import spawnsafe

ECHO = "import json, sys; print(json.dumps([sys.argv[1:], 'spawnsafe._optin' in sys.modules, input()])); sys.exit(7)"
LAUNCH = """
    import sqlite3, sys, torch.multiprocessing

    def train(rank, *things):
        open("entered", "w").close()

    def fail_to_load():
        raise ValueError("only at home")

    class Homebound:
        def __reduce__(self):
            return fail_to_load, ()

    if __name__ == "__main__":
        print("preparing")
        try:
            torch.multiprocessing.spawn(train, eval(sys.argv[1]), nprocs=64)
            open("went on", "w").close()
        finally:
            open("tidied", "w").close()
"""


def command(programs, *words, **options):
    return programs.python("-m", "spawnsafe", *words, **options)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.02)


@pytest.mark.parametrize("program", [["echo.py"], ["-m", "echo"], ["--", "-u", "echo.py"]])
def test_run_passes_on_arguments_input_and_exit_code(programs, program):
    programs.write("echo.py", ECHO)
    arguments = ["--help", "--json", "two words", "--", "-m", "", "é"]
    outcome = command(programs, "run", *program, *arguments, stdin="typed\n", env={"SPAWNSAFE": "0"})
    assert (outcome.code, json.loads(outcome.out)) == (7, [arguments, True, "typed"])


@pytest.mark.parametrize(("verb", "code"), [("run", -signal.SIGTERM), ("check", 128 + signal.SIGTERM)])
def test_a_signal_to_the_command_ends_the_program(programs, verb, code):
    script = programs.write("main.py", "import time; open('started', 'w').close(); time.sleep(600)")
    (scratch := programs.folder / "scratch").mkdir()
    process = programs.start("-m", "spawnsafe", verb, script, env={"TMPDIR": str(scratch)})
    wait_for(programs.folder / "started", process)
    process.terminate()
    assert process.wait(60) == code
    assert not programs.alive() and not list(scratch.iterdir())


@pytest.mark.parametrize("words", [[], ["run"], ["run", "-m"], ["check", "--strict"], ["doctor", "x"], ["fly"]])
def test_a_wrong_command_line_shows_the_usage(programs, words):
    outcome = command(programs, *words)
    assert outcome.code == 2 and outcome.err.startswith("usage: spawnsafe")


def test_the_installed_command_knows_its_version():
    program = Path(sysconfig.get_path("scripts"), "spawnsafe")
    assert subprocess.check_output([program, "--version"], text=True).split() == ["spawnsafe", spawnsafe.__version__]


def check(programs, arguments, *flags):
    outcome = command(programs, "check", *flags, programs.write("main.py", LAUNCH), arguments)
    assert {"entered", "went on", "tidied"} & set(os.listdir(programs.folder)) == {"tidied"}
    return outcome


def test_strict_check_passes_what_stock_torch_can_send(programs):
    outcome = check(
        programs, "torch.nn.Linear(1, 1).forward, torch.multiprocessing.get_context('spawn').Event()", "--strict"
    )
    assert outcome.succeeded().out.startswith("preparing\nThe launch can run, by spawn.")


def test_strict_check_fails_a_launch_that_needs_spawnsafe(programs):
    outcome = check(programs, "[lambda: 1]", "--strict", "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["ok"], report["way"]) == (1, True, "spawn")
    assert "args[0]" in [conversion["path"] for conversion in report["conversions"]]
    assert "preparing" in outcome.err and "stock torch could not send" in outcome.err


@pytest.mark.parametrize(
    ("start", "flags", "code"),
    [
        ("torch.multiprocessing.spawn(read_rate)", [], 1),
        ("torch.multiprocessing.spawn(print, (Registered(),))", [], 1),
        ("list(DataLoader([0], num_workers=1, collate_fn=read_rate, multiprocessing_context='spawn'))", [], 1),
        ("torch.multiprocessing.spawn(print)", ["--inherit"], 0),
    ],
    ids=["global of the guard", "load", "loader", "asked for"],
)
def test_strict_check_fails_what_converts_nothing_but_needs_the_parents_state(programs, start, flags, code):
    source = f"""
        import torch.multiprocessing
        from torch.utils.data import DataLoader

        KINDS = {{}}

        class Registered:
            def __reduce__(self):
                return look_up, ()

        def look_up():
            return KINDS["late"]

        def read_rate(_):
            return RATE

        if __name__ == "__main__":
            RATE = KINDS["late"] = 2
            {start}
    """
    outcome = command(programs, "check", "--strict", *flags, programs.write("main.py", source))
    assert "fork's start" in outcome.out
    assert (outcome.code, "stock torch could not send" in outcome.err) == (code, bool(code))


@needs_pause
def test_check_passes_a_launch_that_would_fork(programs):
    outcome = command(programs, "check", programs.write("main.py", LAUNCH.replace("64", "2")), "[(n for n in 'ab')]")
    assert "forked" in outcome.succeeded().out and not (programs.folder / "entered").exists()


def test_check_fails_a_launch_that_would_be_refused(programs):
    outcome = check(programs, "[{'db': sqlite3.connect('data.db')}]")
    assert outcome.code == 1 and "args[0]['db']" in outcome.out and "Fix:" in outcome.out


def test_check_finds_what_fails_only_in_the_rank(programs):
    script = programs.write("main.py", LAUNCH)
    outcome = command(programs, "check", script, "[Homebound()]", env={"SPAWNSAFE_FORK": "never"})
    assert outcome.code == 1 and "only at home" in outcome.out


@pytest.mark.parametrize(
    ("source", "words"),
    [("pass", "ended"), ("1 / 0", "exit code 1"), ("import os; os.kill(os.getpid(), 9)", "SIGKILL"), (None, "code 2")],
)
def test_check_exits_with_2_if_there_is_no_launch(programs, source, words):
    if source is not None:
        programs.write("main.py", source)
    outcome = command(programs, "check", "--json", "main.py")
    report = json.loads(outcome.out)
    assert (outcome.code, report["ok"]) == (2, False)
    assert words in report["error"] and report["error"] in outcome.err


def test_check_stops_a_program_that_would_carry_on_and_all_that_it_started(programs):
    source = """
        import subprocess, sys, time, spawnsafe

        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        while True:
            try:
                spawnsafe.start_processes(lambda rank: open("entered", "w"), start_method="fork")
            except BaseException:
                time.sleep(0.5)
    """
    programs.write("stubborn.py", source)
    assert "can run, by fork" in command(programs, "check", "-m", "stubborn").succeeded().out
    assert not programs.alive() and not (programs.folder / "entered").exists()


SAVED = """\
import os, torch.multiprocessing

GREETING = "café"
os.write(1, f"{{__name__}}\\n".encode())  # a repeated import's `print` is discarded


def main():
    torch.multiprocessing.spawn(lambda rank: print(ascii(GREETING)))


{guard}:
    main()
"""


@pytest.mark.parametrize(
    ("encoding", "head", "guard"),
    [
        ("utf-8-sig", "", "if '__main__'==__name__"),
        ("latin-1", "# -*- coding: latin-1 -*-\n", "if (\n    __name__ in ('__main__',)\n)"),
    ],
    ids=["byte-order mark", "coding line"],
)
def test_a_script_as_windows_saves_it(programs, encoding, head, guard):
    script = programs.folder / "mes données" / "entraîner le modèle.py"
    script.parent.mkdir()
    script.write_text(head + SAVED.format(guard=guard), encoding=encoding, newline="\r\n")
    # The second name shows that the guard was understood, and the rank imported the script.
    assert command(programs, "run", script).succeeded().out == "__main__\n__mp_main__\n'caf\\xe9'\n"


def test_doctor_covers_every_topic_without_importing_torch(programs):
    outcome = programs.python("-X", "importtime", "-m", "spawnsafe", "doctor").succeeded()
    for words in (spawnsafe.__version__, "Python", "torch_xla", "active; SPAWNSAFE is off", "/dev/shm", "open files"):
        assert words in outcome.out
    assert any(topic in outcome.out for topic in ("accelerators", "GPUs", "TPU chips"))
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "spawnsafe" in imported and not imported & {"torch", "torch_xla"}


def test_doctor_gives_each_problem_its_fix(programs):
    programs.write("torch_xla-1.13.1.dist-info/METADATA", "Name: torch_xla\nVersion: 1.13.1\n")
    program = """if True:
        import resource, runpy
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        runpy.run_module("spawnsafe", run_name="__main__")
    """
    outcome = programs.python("-c", program, "doctor", env={"SPAWNSAFE_WARM": "hot"})
    assert outcome.code == 1
    for words in ("Fix: pip install 'torch==1.13.*'", "up to 256", "ulimit -n", "SPAWNSAFE_WARM must be"):
        assert words in outcome.out


def test_without_the_hook_run_refuses_and_doctor_says_why(programs):
    """A copy on PYTHONPATH, in an environment where spawnsafe is not installed."""
    programs.python("-m", "venv", "--without-pip", "bare").succeeded()
    environment = programs.environment(PYTHONPATH=os.pathsep.join([str(REPOSITORY), sysconfig.get_path("purelib")]))
    for words, code in ((["run", "main.py"], 2), (["doctor"], 1)):
        line = [programs.folder / "bare/bin/python", "-m", "spawnsafe", *words]
        done = subprocess.run(line, env=environment, cwd=programs.folder, capture_output=True, text=True, timeout=60)
        assert done.returncode == code and "Install spawnsafe with pip" in done.stdout + done.stderr


def test_run_turns_its_flags_into_variables_for_the_program(programs):
    programs.write("show.py", "import os; print(*map(os.environ.get, ['SPAWNSAFE_WARM', 'SPAWNSAFE_INHERIT']))")
    assert programs.python("-m", "spawnsafe", "run", "--warm", "--inherit", "show.py").out == "1 1\n"
    assert programs.python("-m", "spawnsafe", "run", "show.py", "--warm").out == "None None\n"
