"""`spawnsafe check` on a script's DataLoaders."""

import json

import pytest

SCRIPT = """
    import sys, torch, spawnsafe
    from torch.utils.data import DataLoader

    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            open("read", "w").close()
            return index

    def loader(context, **fields):
        made = DataLoader(Data(), num_workers=1, multiprocessing_context=context)
        vars(made.dataset).update(fields)  # after the loader was made, as a handle that is opened on first use is
        return made

    if __name__ == "__main__":
        {}
        open("went on", "w").close()
"""


def check(programs, line, *flags):
    outcome = programs.python("-m", "spawnsafe", "check", *flags, programs.write("main.py", SCRIPT.format(line)))
    assert not (programs.folder / "went on").exists()
    return outcome


def test_every_loader_is_reported_when_the_first_starts_workers(programs):
    line = "a, b = (loader(c, rows=(n for n in 'ab')) for c in ('spawn', spawnsafe.get_context())); list(b)"
    outcome = check(programs, line)
    stock, ours = outcome.out.split("The DataLoader at main.py:14 uses ")[1:]
    assert stock.startswith("spawn.\n1 object can't be sent:\n  dataset.rows (generator)")
    assert ours.startswith("get_context().\nIts workers can start") and "dataset.rows" in ours
    assert outcome.code == 1 and not (programs.folder / "read").exists()


@pytest.mark.linux
def test_a_loader_before_a_launch_runs_and_both_are_reported(programs):
    line = "list(loader('fork', rows=(n for n in 'ab'))); spawnsafe.start_processes(print, start_method='fork')"
    outcome = check(programs, line, "--json", "--strict")
    report = json.loads(outcome.out)
    (loader,) = report["loaders"]
    assert (report["ok"], report["way"], loader["ok"], loader["context"]) == (True, "fork", True, "fork")
    assert [culprit["path"] for culprit in loader["culprits"]] == ["dataset.rows"]
    assert outcome.code == 1 and "stock torch could not" in outcome.err and (programs.folder / "read").exists()
