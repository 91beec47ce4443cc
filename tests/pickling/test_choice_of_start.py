"""Which readers of a guard-only global give fork's start."""


def test_only_code_that_is_likely_to_run_counts(programs):
    programs.write("late.py", "def set_up():\n    global VALUE\n    VALUE = 1\n\ndef read():\n    return VALUE\n")
    programs.script("""
        import late, numpy, pytest, torch, spawnsafe

        class Model(torch.nn.Module):
            def save(self): return guarded
            def plot(self): return guarded
            def to(self, *args): return guarded
            def __repr__(self): return guarded
            def on_start(self): return guarded
            def valid_step(self): return guarded
            def summary(self): return late.read()

        class Forward(torch.nn.Module):
            def forward(self): return self.parts()[0].helper()
            def helper(self): return guarded

        class Frozen(torch.nn.Module):
            def train(self, mode=True): return guarded

        class Data:
            def __getitem__(self, index): return guarded

        def idle(rank, thing): pass
        def saves(rank, model): torch.save(model, "x"), numpy.save("x", 1)
        def imports(rank, model):
            import json
            return json.plot
        def constant(rank, model): return getattr(model, "training", None), "plot"
        def unknown(rank, model): return getattr(model, model.method)()
        def binds(rank, model): return globals().update(guarded=1), guarded
        def handles(rank, model):
            try:
                return rank
            except KeyError:
                return usage

        def calls(rank, model): return [model][0].save()
        def shadows(rank, torch): return torch.save()
        def moves(rank, model): return model.to("cpu")
        def names(rank, model): return getattr(model, "plot")()
        def prefix(rank, model): return getattr(model, f"on_{rank}")()
        def suffix(rank, model): return getattr(model, f"{rank}_step")()
        def fire(model, event): return getattr(model, event)()
        def fires(rank, model): return fire(model, "on_start")

        def is_forks(fn, thing):
            return spawnsafe.check(fn, (thing,), load=False).start.startswith("fork")

        def seed(rank, model):
            return getattr(model, "training") and torch.initial_seed()

        if __name__ == "__main__":
            guarded = usage = 1
            late.set_up()
            torch.manual_seed(7)
            model = Model()
            assert not [fn for fn in (idle, saves, imports, constant, unknown, binds, handles) if is_forks(fn, model)]
            assert not [fn for fn in (calls, shadows, moves, names, prefix, suffix, fires) if not is_forks(fn, model)]
            assert not [cls for cls in (Forward, Frozen, Data) if not is_forks(idle, cls())]
            assert spawnsafe.run(seed, (model,), warm=True) != [7]

            model.method = "plot"
            with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="NameError") as caught:
                spawnsafe.run(unknown, (model,), warm=True)
            assert any("__main__.guarded" in note and "inherit=True" in note for note in caught.value.__notes__)
            assert spawnsafe.run(unknown, (model,), warm=True, inherit=True) == [1]
            assert spawnsafe.run(unknown, (model,), warm=True, inherit=False) == [1]
    """)


def test_a_dead_branch_and_a_librarys_common_word_do_not_count(programs):
    programs.script("""
        import psutil, spawnsafe

        DEBUG, LEVEL, OPTIONS = False, 1, {"verbose": False}

        class Plain:
            def kill(self): return guarded

        class Callback:
            def cpu_times(self): return guarded

        class Derived(psutil.Error):
            def kill(self): return guarded

        def uses_library(rank, thing): return psutil.cpu_count()
        def flag(rank, _): return guarded if DEBUG else rank
        def option(rank, _):
            if LEVEL > 0 and not DEBUG:
                return rank
            else:
                return guarded

        def live(rank, _): return rank if DEBUG else guarded
        def local(rank, VERBOSE): return guarded if VERBOSE else rank
        def item(rank, _): return OPTIONS.update(verbose=True) or (guarded if OPTIONS["verbose"] else rank)
        def both(rank, _): return flag(rank, _), guarded

        def is_forks(fn, thing=None):
            return spawnsafe.check(fn, (thing,), load=False).start.startswith("fork")

        if __name__ == "__main__":
            guarded, VERBOSE = 1, False
            assert list(map(is_forks, (flag, option, live, local, item, both))) == [False] * 2 + [True] * 4
            assert [is_forks(uses_library, cls()) for cls in (Plain, Callback, Derived)] == [False, True, True]
    """)
