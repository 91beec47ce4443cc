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
