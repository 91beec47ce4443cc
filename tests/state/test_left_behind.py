"""With torch's start, the user learns of the state that stays behind."""

import json

SETTINGS = """
    import time

    RATE, TOKEN, UNCHANGED, STEPS = 0.1, "", 1, 0
    BATCH = 8
    MODELS, CACHE = {}, {}
    STARTED = time.time()

    class Defaults:
        width = 8

    def step():
        global STEPS
        STEPS += 1
        CACHE["seen"] = True
"""
PROGRAM = """
    import json, logging, sys, textwrap
    import settings, torch

    EPOCHS = 1
    torch.backends.cudnn.benchmark = True

    def work(rank, fails):
        settings.step()
        assert not fails

    def change():
        global EPOCHS
        EPOCHS, settings.RATE, settings.TOKEN, settings.Defaults.width = 3, 0.5, "hunter2", 64
        settings.BATCH = 16
        settings.MODELS["small"] = dict
        textwrap.fill = lambda text: text
        logging.basicConfig(level="INFO")
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
"""
CHANGED = {
    *(f"settings.{name}" for name in ("RATE", "TOKEN", "BATCH", "MODELS", "Defaults.width")),
    *("__main__.EPOCHS", "textwrap.fill", "logging.root", "torch.manual_seed", "torch.set_default_dtype"),
}


def test_check_and_a_failed_rank_name_what_the_parent_has_changed(programs):
    programs.write("settings.py", SETTINGS)
    outcome = programs.script(f"""{PROGRAM}
    def notes():
        try:
            spawnsafe.spawn(work, (True,), warm=True)
        except torch.multiprocessing.ProcessRaisedException as error:
            return error.__notes__

    if __name__ == "__main__":
        import spawnsafe

        spawnsafe.spawn(work, (False,), warm=True)
        start, differences = notes()
        assert "torch's start" in start and "value of settings.STEPS.\\n" in differences  # the rank has counted on
        change()
        report = spawnsafe.check(work, (False,))
        inheriting = spawnsafe.check(work, (False,), load=False, inherit=True)
        assert report.ok and inheriting.ok and not inheriting.left_behind
        print(json.dumps([report.to_dict(), str(report), notes()]))
    """)
    report, text, (_, note) = json.loads(outcome.out)
    assert {finding["path"] for finding in report["left_behind"]} == CHANGED
    assert "settings.RATE" in text and "inherit=True" in text and "torch's start" in text
    assert "settings.RATE" in note and "and 3 more" in note and "SPAWNSAFE_INHERIT=1" in note
    assert "hunter2" not in outcome.out and "SpawnSafeWarning" not in outcome.err


def test_the_check_command_takes_inherit(programs):
    programs.write("settings.py", SETTINGS)
    programs.write(
        "main.py",
        f"""{PROGRAM}
    if __name__ == "__main__":
        change()
        settings.CACHE["batches"] = (n for n in ())
        torch.multiprocessing.spawn(work, (False,))
    """,
    )
    report = json.loads(programs.python("-m", "spawnsafe", "check", "--inherit", "--json", "main.py").succeeded().out)
    assert [finding["path"] for finding in report["left_behind"]] == ["settings.CACHE['batches']"]


def test_a_changed_global_that_ranks_read_is_named_once_unless_inherit_is_set(programs):
    programs.write("settings.py", SETTINGS)
    outcome = programs.script("""
        import sys, settings, spawnsafe

        def read(rank):
            return settings.RATE, settings.UNCHANGED, settings.Defaults.width, settings.STARTED > 0

        if __name__ == "__main__":
            settings.RATE, settings.BATCH, settings.Defaults.width = 0.5, 16, 64
            assert spawnsafe.run(read, nprocs=2, warm=True) == [(0.1, 1, 8, True)] * 2
            assert spawnsafe.run(read, warm=True, inherit=False) == [(0.1, 1, 8, True)]
            assert spawnsafe.run(read, warm=True, inherit=True) == [(0.5, 1, 64, True)]
    """)
    assert outcome.err.count("settings.RATE") == outcome.err.count("settings.Defaults.width") == 1
    assert not [name for name in ("BATCH", "UNCHANGED", "STARTED") if name in outcome.err]
