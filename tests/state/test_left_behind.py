"""Without `inherit` nothing changes, and the user still learns of the state that stays behind."""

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
        assert not [name for name in sys.modules if name.startswith("spawnsafe._state")]
        assert notes() == []
        change()
        report = spawnsafe.check(work, (False,))
        quick = spawnsafe.check(work, (False,), load=False)
        inheriting = spawnsafe.check(work, (False,), load=False, inherit=True)
        assert report.ok and inheriting.ok and not inheriting.left_behind
        print(json.dumps([report.to_dict(), str(report), quick.to_dict(), notes()]))
    """)
    report, text, quick, (note,) = json.loads(outcome.out)
    assert {finding["path"] for finding in report["left_behind"]} == CHANGED
    assert {"settings.BATCH", "__main__.EPOCHS"} <= {finding["path"] for finding in quick["left_behind"]} <= CHANGED
    assert "settings.RATE" in text and "inherit=True" in text
    assert "settings.RATE" in note and "and 2 more" in note and "SPAWNSAFE_INHERIT=1" in note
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


def test_a_launch_warns_of_lost_settings_if_the_script_is_not_imported_again(programs):
    programs.script("""
        import warnings, torch, spawnsafe

        def launch(**options):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", spawnsafe.SpawnSafeWarning)
                (dtype,) = spawnsafe.run(lambda rank: torch.get_default_dtype(), warm=True, **options)
            return dtype, [finding.path for warning in caught for finding in warning.message.report.warnings]

        assert launch() == (torch.float32, [])
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        assert launch() == (torch.float32, ["torch.set_default_dtype", "torch.manual_seed"])
        assert launch(inherit=False) == (torch.float32, [])
        assert launch(inherit=True) == (torch.float64, [])
    """)
