"""The example notebook. It downloads distilgpt2 from Hugging Face, so the caller's HF_* variables are passed on."""

import pytest
from harness import REPOSITORY
from kernel import run_notebook


@pytest.mark.timeout(900)
def test_both_ranks_teach_the_notebooks_model_and_again_after_an_edit(tmp_path):
    before, _, first, second = run_notebook(tmp_path, REPOSITORY / "examples/fine_tune.ipynb", SPAWNSAFE_FORK="never")
    assert "The red robot likes" in before.out and "apples" not in before.out
    assert first.out.splitlines()[-2:] == ["The red robot likes apples", "The blue robot likes trains"]
    assert second.out.splitlines()[-2:] == ["The red robot likes music", "The blue robot likes rain"]
    for cell in (first, second):
        assert "8/8" in cell.err and "SpawnSafeWarning" not in cell.err
