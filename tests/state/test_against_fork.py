"""Every program of table.py gives in a child with `inherit` what it gives under fork."""

import json
import re
from pathlib import Path

import pytest
from harness import Programs, fail_on_leaks

pytestmark = pytest.mark.slow
TABLE = Path(__file__).with_name("table.py").read_text()
NAMES = re.findall(r"^def set_(\w+)", TABLE, re.MULTILINE)
SETTINGS = """
RATE, OPTIONS = 0.1, None
SHARED = {"model": {"width": 8}, "old": 1}
WIDTHS = SHARED["model"]

def double(value):
    return 2 * value
"""
LAUNCHES = """
import json, multiprocessing, sys, warnings, spawnsafe

def put_seen(queue):
    queue.put(see_all())

def in_process(method):
    context = multiprocessing.get_context(method)
    queue = context.SimpleQueue()
    process = context.Process(target=put_seen, args=(queue,))
    process.start()
    seen = queue.get()
    process.join()
    return seen

def main():
    change_all()
    warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
    if __file__ == "<stdin>":  # a cell's lock is among what fn brings, and so is copied with a warning
        warnings.filterwarnings("ignore", "(?s)Take note:.[^\\n]*_thread.lock")
    seen = {"off": spawnsafe.run(see_all, inherit=False, warm=True)[0]} if "table" in sys.modules else {}
    seen["rank"], seen["second rank"] = spawnsafe.run(see_all, nprocs=2, inherit=True, fork="never", warm=True)
    seen["worker of a rank"], = spawnsafe.run(lambda rank: in_process("spawn"), inherit=True, fork="never", warm=True)
    seen["cold rank"], = spawnsafe.run(see_all, inherit=True, fork="never")
    # Without fork, the parent itself shows what a forked child would see.
    seen["fork"] = in_process("fork") if "fork" in multiprocessing.get_all_start_methods() else see_all()
    with open("seen.json", "w") as file:
        json.dump(seen, file)

if __name__ == "__main__":
    main()
"""
LAYOUTS = {
    "module": ("main.py", f"from table import change_all, see_all\n{LAUNCHES}"),
    "script": ("main.py", TABLE + LAUNCHES),
    "cell": ("-", TABLE + LAUNCHES),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def seen(request, tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp(request.param))
    argument, source = LAYOUTS[request.param]
    files = {"main.py": source, "table.py": TABLE, "settings.py": SETTINGS}
    files["reads_options.py"] = "import settings\nDEPTH, CALLS = settings.OPTIONS.depth, []"
    for name, text in files.items():
        (programs.folder / name).write_text(text)
    programs.python(argument, stdin=source).succeeded()
    fail_on_leaks(programs.alive)
    return json.loads((programs.folder / "seen.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_child_sees_what_a_forked_one_sees(seen, name):
    expected = seen["fork"][name]
    assert not expected.startswith("raised")
    assert seen["rank"][name] == seen["second rank"][name] == seen["cold rank"][name] == expected
    assert seen["worker of a rank"][name] == expected
    assert "off" not in seen or seen["off"][name] != expected
