"""The fork fallback. It runs as a program, because the gate judges the whole process."""


def test_the_fallback_forks_when_it_is_safe_and_only_then(ordinals, programs):
    programs.script(f"""
        import multiprocessing, os, threading
        import chips, pytest, spawnsafe, torch, torch_xla

        def train(ordinal, numbers, written, barrier):
            barrier.wait(60)
            written[ordinal] = (torch.ones((), device=torch_xla.device()) + ordinal).item()
            return numbers.gi_frame.f_locals["n"], torch.initial_seed()

        def refuse_to_load():
            raise ValueError("not in another process")

        class Homebound:
            def __reduce__(self):
                return refuse_to_load, ()

        if __name__ == "__main__":
            ordinals = {ordinals}
            numbers, written = (n for n in range(5, 9)), torch.zeros(len(ordinals))
            args = (numbers, written, multiprocessing.get_context("spawn").Barrier(len(ordinals)))
            next(numbers)
            torch.manual_seed(1)

            for start_method in ("spawn", "fork"):
                written.zero_()
                with pytest.warns(spawnsafe.SpawnSafeWarning, match=r"(?s)forked.*args\\[0\\] \\(generator"):
                    results = spawnsafe.xla.run(train, args, start_method=start_method)
                assert list(results) == ordinals and written.tolist() == [o + 1 for o in ordinals]
                assert all(n == 5 and seed == 1 for n, seed in results.values())

            # The first pool has to be gone, threads and all, before the gate is asked.
            if "TEST_CHIPS" in os.environ:
                with pytest.warns(spawnsafe.SpawnSafeWarning, match="ValueError.*refuse_to_load"):
                    meet = lambda ordinal, thing, barrier: barrier.wait(60)
                    assert list(spawnsafe.xla.run(meet, (Homebound(), args[2]), start_method="fork")) == ordinals

            written.zero_()
            with pytest.raises(spawnsafe.PreflightError, match='fork="never"'):
                spawnsafe.xla.spawn(train, args, fork="never")
            threading.Thread(target=threading.Event().wait, name="uploader", daemon=True).start()
            with pytest.raises(spawnsafe.PreflightError, match="uploader"):
                spawnsafe.xla.spawn(train, args)
            assert not written.any()
    """)


def test_forked_ranks_have_the_parents_seed_and_import_nothing(two_chips, programs):
    outcome = programs.script("""
        import multiprocessing, os, threading
        import chips, psutil, spawnsafe, torch

        torch.manual_seed(7)
        os.write(1, b"imported\\n")

        def train(ordinal, numbers, barrier):
            barrier.wait(60)
            return torch.initial_seed()

        if __name__ == "__main__":
            torch.manual_seed(1)
            args = ((n for n in range(3)), multiprocessing.get_context("spawn").Barrier(2))
            assert spawnsafe.xla.run(train, args) == {0: 1, 1: 1}

            # Counting has no upper limit, and it leaves nothing that the fork would inherit.
            from spawnsafe._parent.xla_launcher import count_processes

            os.environ["TEST_CHIPS"] = "32"
            this = psutil.Process()
            children, threads, descriptors = this.children(), threading.enumerate(), this.num_fds()
            assert count_processes() == 32
            assert (this.children(), threading.enumerate()) == (children, threads) and this.num_fds() <= descriptors
    """)
    assert outcome.out.count("imported") == 1
