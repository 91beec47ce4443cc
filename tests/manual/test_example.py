import re

from harness import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "char_lm.py"


def test_loss_falls_and_the_ranks_agree(programs):
    outcome = programs.python(EXAMPLE, "--steps", "40").succeeded()
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", outcome.out).groups())
    assert last < 0.8 * first and "weights are equal" in outcome.out
    assert "SpawnSafeWarning" not in outcome.err


def test_torchs_own_spawn_fails(programs):
    text = programs.write("my text.txt", "\ufeffsome words\r\n" * 10)
    outcome = programs.python(EXAMPLE, text, "--torch")
    assert outcome.code == 1 and re.search(r"Can't (pickle|get) local object", outcome.err)


def test_the_loader_example_learns_and_fails_under_torch(programs):
    example = EXAMPLE.with_name("loader.py")
    outcome = programs.python(example).succeeded()
    accuracies = re.findall(r"accuracy ([\d.]+)", outcome.out)
    assert len(accuracies) == 3 and float(accuracies[-1]) > 0.9 and not outcome.err
    assert "cannot pickle 'sqlite3.Connection'" in programs.python(example, "--torch").err
