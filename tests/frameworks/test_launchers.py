"""accelerate, ignite and Catalyst, each through its own launcher."""

import pytest


def test_accelerates_notebook_and_debug_launchers(opted_in):
    """Both fork. What the opt-in adds is a checkpoint that stock torch can't save."""
    source = """
        import os, torch
        from accelerate import Accelerator, debug_launcher, notebook_launcher

        def make_training(name):
            def train(offset):
                accelerator = Accelerator(cpu=True)
                ranks = accelerator.gather(torch.tensor([accelerator.process_index + offset]))
                accelerator.save({"ranks": ranks, "schedule": lambda step: step * offset}, name)
                accelerator.wait_for_everyone()

            return train

        if __name__ == "__main__":
            notebook_launcher(make_training("notebook.pt"), (5,), num_processes=2, use_port=os.environ["MASTER_PORT"])
            debug_launcher(make_training("debug.pt"), (5,), num_processes=2)
            for name in ("notebook.pt", "debug.pt"):
                saved = torch.load(name, weights_only=False)
                assert saved["ranks"].tolist() == [5, 6] and saved["schedule"](2) == 10
    """
    opted_in(source, stock_says="local object")


def test_ignites_parallel(opted_in):
    source = """
        import os, torch
        import ignite.distributed as idist
        from ignite.engine import Engine

        def main():
            totals = torch.zeros(2)

            def train(local_rank, step):
                state = Engine(step).run([local_rank + 1])
                totals[local_rank] = idist.all_reduce(state.output)

            port = int(os.environ["MASTER_PORT"])
            with idist.Parallel(backend="gloo", nproc_per_node=2, master_port=port) as parallel:
                parallel.run(train, lambda engine, batch: batch * 100)
            assert totals.tolist() == [300, 300]

        if __name__ == "__main__":
            main()
    """
    opted_in(source, stock_says="local object")


def test_catalyst_21_9_with_its_control_flow_callback(opted_in):
    """That callback keeps its condition as a local function."""
    source = """
        import os, torch
        from catalyst import dl

        class GlooEngine(dl.DistributedDataParallelEngine):
            def setup_process(self, rank=-1, world_size=1):  # the release's own assumes CUDA
                self._rank, self._device = rank, "cpu"
                torch.distributed.init_process_group("gloo", rank=rank, world_size=world_size)

        class CountEpochs(dl.Callback):
            def __init__(self, table):
                super().__init__(dl.CallbackOrder.external)
                self.table = table

            def on_loader_start(self, runner):
                self.table[runner.engine.rank, runner.stage_epoch_step - 1] += 1

        if __name__ == "__main__":
            table, model = torch.zeros(2, 3), torch.nn.Linear(1, 1)
            rows = [(torch.ones(1), torch.ones(1))] * 4
            engine = GlooEngine(
                address="127.0.0.1",
                port=os.environ["MASTER_PORT"],
                ddp_kwargs={"device_ids": None},
                process_group_kwargs={"backend": "gloo", "world_size": 2},
            )
            dl.SupervisedRunner().train(
                engine=engine,
                model=model,
                criterion=torch.nn.L1Loss(),
                optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
                loaders={"train": torch.utils.data.DataLoader(rows)},
                callbacks=[dl.ControlFlowCallback(CountEpochs(table), epochs=[1, 3])],
                num_epochs=3,
            )
            assert table.tolist() == [[1, 0, 1]] * 2, table
    """
    opted_in(source, stock_says="local object")


LAUNCHES = {
    "lightning": "import lightning; "
    "lightning.Fabric(accelerator='cpu', strategy='ddp_spawn', devices=2).launch(lambda fabric: work())",
    "ignite": "import ignite.distributed as idist; idist.spawn('gloo', lambda rank: work(), (), nproc_per_node=2, "
    "master_port=int(os.environ['MASTER_PORT']))",
    "elastic": "from torch.distributed.launcher.api import LaunchConfig, elastic_launch; elastic_launch(LaunchConfig("
    "1, 1, 2, run_id='a', rdzv_backend='c10d', rdzv_endpoint='127.0.0.1:0', local_addr='127.0.0.1'), work)()",
}


@pytest.mark.parametrize("framework", LAUNCHES)
def test_the_variable_brings_the_parents_state_to_a_frameworks_ranks(opted_in, framework):
    source = f"""
        import os, torch

        SETTINGS = {{"rate": 0.1}}

        def work():
            os.write(1, f"seen {{SETTINGS['rate']}} {{torch.get_default_dtype()}}\\n".encode())

        if __name__ == "__main__":
            SETTINGS["rate"] = 0.5
            torch.set_default_dtype(torch.float64)
            {LAUNCHES[framework]}
    """
    assert opted_in(source, SPAWNSAFE_INHERIT="1").out.count("seen 0.5 torch.float64") == 2
