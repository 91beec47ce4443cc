"""Each private name of torch_xla that spawnsafe leans on."""


def test_private_names(programs):
    programs.script("""
        import concurrent.futures, importlib, multiprocessing, sys, torch
        from spawnsafe._upstream import torch_internals, xla_internals

        assert xla_internals.xla_launcher() is None and not xla_internals.xla_runtime_started()
        import torch_xla
        launcher = xla_internals.xla_launcher()
        assert launcher is importlib.import_module(xla_internals.XLA_LAUNCHER)
        assert any(name.startswith(torch_internals.GENERATED_MODULES) for name in sys.modules)

        sizes, context = [], type(multiprocessing.get_context("fork"))()
        def worker(**options):
            process = multiprocessing.get_context("fork").Process(**options)
            sizes.append(xla_internals.pool_size(process))
            return process
        context.Process = worker
        with concurrent.futures.ProcessPoolExecutor(3, context) as pool:
            pool.submit(int).result()
        assert set(sizes) == {3}

        states = []
        def around(start):
            states.append(xla_internals.xla_runtime_started())
            start()
            states.append(xla_internals.xla_runtime_started())
        xla_internals.wrap_xla_runtime_start(around)
        launcher.initialize_multiprocess(0, 1)
        assert states == [False, True]

        from spawnsafe._upstream import device_internals
        tensor, other = device_internals.xla_tensors_to_host([torch.ones(1, device="xla"), "kept"])
        assert (tensor.device.type, tensor.tolist(), other) == ("cpu", [1.0], "kept")
    """)
