"""What no worker seems to use costs little, and is never stale without a word."""

import torch

from spawnsafe._state.checksums import digest, digest_or_mismatch

LATE = """
    import threading, torch

    RATE, CONFIG, LOCK, ACTIVATION = 0.1, None, threading.Lock(), abs
    MEAN, UNCHANGED, LAYER, SCALE = torch.zeros(1), torch.ones(1), torch.nn.Identity(), lambda x: x
"""


def test_a_module_that_only_a_library_imports_in_the_worker(programs):
    programs.write("late.py", LATE)
    programs.script("""
        import pydoc, spawnsafe, torch

        CONFIG, NAMES = {"width": 8}, ["RATE", "CONFIG", "LOCK", "ACTIVATION", "MEAN", "UNCHANGED", "LAYER", "SCALE"]

        class Settings(list):
            def __getitem__(self, index):
                module = self.find(self.module)
                return repr(vars(module)[NAMES[index]]), module.CONFIG is CONFIG

        if __name__ == "__main__":
            import late

            late.RATE, late.CONFIG, late.ACTIVATION = 0.5, CONFIG, round
            late.LAYER, late.SCALE = torch.nn.ReLU(), lambda y: 0
            late.MEAN.add_(1)
            dataset = Settings(NAMES)
            dataset.find, dataset.module = pydoc.locate, "late"
            context = spawnsafe.get_context()
            loader = torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context=context)
            texts, are_same = zip(*loader)
            rate, config, lock, activation, mean, unchanged, layer, scale = texts
            assert (rate, config, activation, unchanged) == ("0.5", repr(CONFIG), repr(round), "tensor([1.])"), texts
            assert all(are_same) and "unlocked" in lock
            assert all(text.startswith("<placeholder") for text in (mean, layer, scale)), texts
    """)


def test_a_large_string_that_no_code_reads_stays_behind(programs):
    programs.script("""
        import spawnsafe

        if __name__ == "__main__":
            corpus = "text" * 1_000_000
            report = spawnsafe.check(print, inherit=True)
            assert report.copied_bytes < 1 << 20 and [each.path for each in report.left_behind] == ["__main__.corpus"]
    """)


def test_a_change_deep_in_a_tensor_changes_its_digest():
    table = torch.zeros(1000, 100)
    before = digest(table)
    table.data[-1, -1] = 5
    assert digest(table) != before == digest(torch.zeros(1000, 100))


def test_a_sample_never_counts_as_alike():
    for whole in (list(range(5000)), {"text": "x" * 100_000}, torch.nn.Linear(100, 100)):
        assert digest_or_mismatch(whole) == digest(whole)
    for sampled in ([{"label": n} for n in range(5000)], torch.zeros(1 << 24), set(range(5000)), [[[[[[[[[1]]]]]]]]]):
        assert digest_or_mismatch(sampled) != digest(sampled)
