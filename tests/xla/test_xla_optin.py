"""Programs that never name spawnsafe, under SPAWNSAFE=1 and `spawnsafe check`."""

import json

import pytest

ON = {"SPAWNSAFE": "1"}


def test_unchanged_spawn_and_launch(four_devices, programs):
    source = """
        from torch_xla.distributed.xla_multiprocessing import spawn
        import multiprocessing, os, time
        import pytest, torch, torch_xla

        if __name__ == "__main__":
            seen, barrier = torch.zeros(4).share_memory_(), multiprocessing.get_context("spawn").Barrier(4)

            def add(ordinal, amount):
                barrier.wait(60)
                seen[ordinal] += amount()

            spawn(add, (lambda: 1,))
            torch_xla.launch(add, (lambda: 10,), start_method="fork")
            assert seen.tolist() == [11] * 4

            with pytest.raises(KeyError):
                spawn(lambda ordinal: {}["key"] if ordinal else time.sleep(600), start_method="fork")
            with pytest.raises(ValueError, match="Unsupported nprocs"):
                spawn(print, nprocs=2)
            here = []
            spawn(lambda ordinal: here.append(os.getpid()), nprocs=1)
            assert here == [os.getpid()]
    """
    programs.script(source, env=ON)


def test_a_loader_closure_patched_onto_a_lightning_module(four_devices, programs):
    """What `Trainer.fit(model, loader)` once did to the model, launched as Lightning's XLA strategy launches."""
    source = """
        import copy, multiprocessing
        import lightning, torch, torch_xla
        import torch_xla.distributed.xla_multiprocessing as xmp
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.tensor(2.0))

        class Fitter:
            def fit(self, model, loader, start_method):
                def patch_train_dataloader():
                    return loader

                model.train_dataloader = patch_train_dataloader
                with multiprocessing.Manager() as manager:
                    results = manager.Queue()
                    xmp.spawn(self.train, args=(model, results), start_method=start_method, join=False)
                    return sorted(results.get(timeout=5) for _ in range(4))

            def train(self, ordinal, model, results):
                model = copy.deepcopy(model).to(torch_xla.device())
                loss = sum(model.weight * batch.to(model.device).sum() for batch in model.train_dataloader())
                loss.backward()
                results.put((ordinal, model.weight.grad.item()))

        if __name__ == "__main__":
            loader = DataLoader([1.0, 2.0, 3.0], batch_size=2, collate_fn=lambda items: torch.tensor(items))
            for start_method in ("spawn", "fork"):
                assert Fitter().fit(Model(), loader, start_method) == [(ordinal, 6.0) for ordinal in range(4)]
    """
    outcome = programs.script(source, env={**ON, "SPAWNSAFE_FORK": "never"})
    assert "SpawnSafeWarning" not in outcome.err


def test_install_and_uninstall_after_the_import(four_devices, programs):
    programs.script("""
        import pickle, pytest, spawnsafe, torch
        from torch_xla import launch
        from torch_xla._internal import pjrt

        stock, seen = pjrt.spawn, torch.zeros(4)
        with pytest.raises(pickle.PicklingError):
            launch(lambda ordinal: None, start_method="fork")
        spawnsafe.install()
        launch(lambda ordinal, seen: seen[ordinal].add_(1), (seen,), start_method="fork")
        assert seen.tolist() == [1] * 4
        spawnsafe.uninstall()
        assert pjrt.spawn is stock

        # A release that starts its processes in some other way.
        pjrt.run_multiprocess = lambda fn, start_method: seen.zero_()
        with pytest.warns(spawnsafe.SpawnSafeWarning, match="(?s)torch_xla.*does not recognise"):
            spawnsafe.install()
        launch(print)
        assert pjrt.spawn is stock and not seen.any()
    """)


@pytest.mark.parametrize(
    ("call", "code"),
    [("xmp.spawn(touch, (event,), nprocs=1)", 0), ("torch_xla.launch(touch, (event,))", 1)],
)
def test_check_runs_no_fn_and_strict_knows_that_stock_refuses_an_event(four_devices, programs, call, code):
    source = f"""
        import multiprocessing

        def touch(ordinal, event):
            open("entered", "w").close()

        if __name__ == "__main__":
            import torch_xla, torch_xla.distributed.xla_multiprocessing as xmp

            event = multiprocessing.get_context("spawn").Event()
            {call}
    """
    outcome = programs.python("-m", "spawnsafe", "check", "--strict", "--json", programs.write("main.py", source))
    assert (outcome.code, json.loads(outcome.out)["ok"]) == (code, True)
    assert not (programs.folder / "entered").exists()
