"""Launches from the cells of a real kernel. Each notebook runs once, and the tests read its outputs."""

import sys

import pytest
from kernel import run_cells

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SET_UP = r"""
import ctypes, logging, os, pathlib, sys, threading, time
import psutil, spawnsafe, torch
from tqdm import tqdm

log = logging.getLogger("training")
log.addHandler(logging.StreamHandler())
log.propagate = False

class Table:
    def __init__(self, rank):
        self.rank = rank

    def _repr_html_(self):
        return f"<b>{self.rank}</b>" + " " * 200_000

def talk(rank):
    print("printed", rank, "é→")
    os.write(1, f"native {rank}\n".encode())
    log.warning("logged %d", rank)
    display(Table(rank))
    print("after", rank)
    for _ in tqdm(range(3), desc=f"bar {rank}"):
        pass
"""
WAYS = {
    "fallback": "spawnsafe.spawn(lambda rank, _: talk(rank), (ctypes.pointer(ctypes.c_int()),), nprocs=2)",
    "cold": "spawnsafe.spawn(talk, nprocs=2, warm=False)",
    "warm": "spawnsafe.spawn(talk, nprocs=2, warm=True)",
    "forked": "spawnsafe.start_processes(talk, nprocs=2, start_method='fork')",
}
NEED_FORK = ("forked", "fallback")
CELLS = {
    "logs": "spawnsafe.spawn(talk, log_dir='logs'); LOG = pathlib.Path('logs/rank0.log').read_text('utf-8')",
    "read the log": "print(ascii(LOG))",
    "live": """
from IPython.utils.capture import capture_output

def wait_to_be_seen(rank):
    print("waiting")
    while not os.path.exists("seen"):
        time.sleep(0.01)

with capture_output() as captured:
    context = spawnsafe.spawn(wait_to_be_seen, join=False, timeout=100)
    while not context.join(0.01):
        if captured.stdout == "waiting\\n":
            pathlib.Path("seen").touch()
""",
    "shell": """
WORD, EXTRA, UNSENDABLE = "global", 40, (number for number in [])

def use_the_shell(rank):
    local = f"local{rank}"
    !echo {local} $WORD UNSENDABLE
    lines = !echo captured
    %time total = EXTRA + 2
    assert not hasattr(sys, "ps1")
    return list(lines), type(get_ipython()).__name__

print(spawnsafe.run(use_the_shell, fork="never"))
""",
    "exit": "spawnsafe.spawn(lambda rank: exit(3), fork='never')",
    "update": """
from IPython.display import HTML, clear_output

def update(rank):
    print("cleared")
    clear_output()
    display(HTML("old"), display_id=True).update(HTML("new"))

spawnsafe.spawn(update)
""",
    "make bars": """
import tqdm.notebook as widgets
bar, unused = tqdm(total=4, desc="text"), tqdm(total=4, desc="unused")
widget = widgets.tqdm(total=4, desc="widget")
""",
    "use bars": """
def tick(rank):
    bar.update(2), widget.update(3)
    return bar.n, widget.n, unused.n

print(spawnsafe.run(tick, fork="never"), bar.n)
""",
    "own widget": "spawnsafe.spawn(lambda rank: list(widgets.tqdm(range(7), desc='in the rank')))",
    "worker": """
class Shown(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return callable(display) and get_ipython() is not None

spawnsafe.install()
print(list(torch.utils.data.DataLoader(Shown(), None, num_workers=1, multiprocessing_context="spawn")))
spawnsafe.uninstall()
""",
    "context": """
log.setLevel("INFO")
collate = lambda batch: (batch[0] + EXTRA, logging.getLogger("training").level)
context = spawnsafe.get_context()
print(list(torch.utils.data.DataLoader(range(2), collate_fn=collate, num_workers=2, multiprocessing_context=context)))
""",
    "inherit": """
torch.manual_seed(5), torch.set_default_dtype(torch.float64)
print(spawnsafe.run(lambda rank: (torch.initial_seed(), torch.ones(1).dtype, log.level), inherit=True))
torch.seed(), torch.set_default_dtype(torch.float32);
""",
    "failure": "def fail(rank):\n    return {}['missing']\n\nspawnsafe.spawn(fail)",
    "flood": """
def flood(rank):
    for number in range(12_000):
        print(f"{number:999}")

before = psutil.Process().memory_info().rss
spawnsafe.spawn(flood)
print(psutil.Process().memory_info().rss - before, file=sys.stderr)
""",
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """With descriptors left alone, as on Windows: all that appears has come through our pipes."""
    ways = {way: cell for way, cell in WAYS.items() if sys.platform == "linux" or way not in NEED_FORK}
    sources = {"set-up": SET_UP, **ways, **CELLS}
    return run_cells(tmp_path_factory.mktemp("cells"), sources, captures_descriptors=False, SPAWNSAFE_WARM="1")


def check_talk(cell):
    for rank in (0, 1):
        lines = [line for line in cell.out.splitlines() if str(rank) in line]
        assert lines == [f"printed {rank} é→", f"native {rank}", f"after {rank}"]
        assert cell.err.count(f"logged {rank}") == 1
        assert f"bar {rank}: 100%" in cell.err
        shown = [output.get("text") or output.data["text/html"] for output in cell.outputs]
        positions = [
            [index for index, text in enumerate(shown) if part in text]
            for part in (f"printed {rank}", f"<b>{rank}</b>", f"after {rank}")
        ]
        assert [len(found) for found in positions] == [1, 1, 1] and positions == sorted(positions)


@pytest.mark.parametrize("way", [pytest.param(w, marks=pytest.mark.linux if w in NEED_FORK else ()) for w in WAYS])
def test_output_appears_under_the_cell_once_and_in_order(cells, way):
    check_talk(cells[way])


@pytest.mark.linux
def test_nothing_is_doubled_by_a_kernel_that_captures_descriptors(tmp_path):
    cells = run_cells(tmp_path, {"set-up": SET_UP, "cold": WAYS["cold"], "forked": WAYS["forked"]})
    check_talk(cells["cold"])
    check_talk(cells["forked"])


def test_log_dir_gets_the_text_too(cells):
    assert "after 0" in cells["logs"].out
    log = cells["read the log"].out
    assert r"native 0\n" in log and "logged 0" in log and "message-" not in log


def test_output_arrives_while_the_rank_runs(cells):
    assert cells["live"].out == ""


def test_commands_and_magics_see_local_and_global_names(cells):
    out = cells["shell"].out
    assert "local0 global UNSENDABLE" in out and "Wall time" in out
    assert "[(['captured'], 'ZMQInteractiveShell')]" in out


def test_exit_ends_the_rank_with_its_code(cells):
    assert "terminated with exit code 3" in cells["exit"].traceback


def test_a_display_can_be_cleared_and_updated(cells):
    assert cells["update"].out == ""
    assert [data["text/html"] for data in cells["update"].displays] == ["new"]


def test_bars_from_another_cell_go_on_under_this_one(cells):
    cell = cells["use bars"]
    assert cell.out == "[(2, 3, 0)] 0\n"
    assert "text:  50%" in cell.err and "widget:  75%" in cell.err and "unused" not in cell.err


def test_a_ranks_own_widget_is_shown_and_updated(cells):
    (data,) = cells["own widget"].displays
    assert "7/7" in str(cells["own widget"].widget(data["application/vnd.jupyter.widget-view+json"]["model_id"]))


def test_a_loaders_worker_may_name_the_shell(cells):
    assert cells["worker"].out == "[True]\n"


def test_a_failure_reads_as_the_users_traceback_once(cells):
    traceback = cells["failure"].traceback
    assert traceback.count("KeyError: 'missing'") == 1 and "    return {}['missing']" in traceback
    assert traceback.count("File ") <= 3 and len(traceback.splitlines()) < 40


def test_the_kernel_keeps_no_copy_of_the_output(cells):
    assert cells["flood"].out.split() == list(map(str, range(12_000)))
    assert int(cells["flood"].err) < 6e6


def test_workers_and_ranks_take_on_what_cells_have_set(cells):
    assert cells["context"].out == "[(40, 20), (41, 20)]\n"
    assert cells["inherit"].out == "[(5, torch.float64, 20)]\n"
