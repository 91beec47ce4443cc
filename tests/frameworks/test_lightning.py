import json

import pytest

# Each rank sees one sample, 2 or 6 after collation. DDP averages the gradients, so one step lands on 4.
TRAINER = """
    import pathlib, lightning, torch
    from torch.utils.data import DataLoader

    def main():
        class Mean(lightning.LightningModule):
            def __init__(self, loss):
                super().__init__()
                self.value, self.loss = torch.nn.Parameter(torch.zeros(1)), loss

            def training_step(self, batch):
                pathlib.Path(f"stepped{{self.global_rank}}").touch()
                return self.loss(self.value, batch)

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
                return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5)]

        model = Mean(lambda value, batch: (value - batch).square().sum())
        loader = DataLoader([1.0, 3.0], collate_fn=lambda items: torch.tensor(items) * 2, num_workers={workers})
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy={strategy!r}, max_epochs=1, logger=False)
        trainer.fit(model, loader)
        assert model.value.item() == 4, model.value
        assert pathlib.Path(trainer.checkpoint_callback.best_model_path).exists()
        assert pathlib.Path("stepped0").exists() and pathlib.Path("stepped1").exists()

    if __name__ == "__main__":
        main()
"""


def test_ddp_spawn_with_a_local_module_and_loader_workers(opted_in):
    opted_in(TRAINER.format(strategy="ddp_spawn", workers=1), stock_says="local object")


def test_ddp_notebook_keeps_forks_meaning(opted_in):
    """Had the parameter been shared, both ranks would step it, and it would not end at 4."""
    opted_in(TRAINER.format(strategy="ddp_notebook", workers=0))


@pytest.mark.parametrize(("strategy", "way"), [("ddp_spawn", "spawn"), ("ddp_notebook", "fork")])
def test_check_stops_a_trainer_at_its_launch(programs, strategy, way):
    script = programs.write("main.py", TRAINER.format(strategy=strategy, workers=0))
    outcome = programs.python("-m", "spawnsafe", "check", "--json", script).succeeded()
    assert json.loads(outcome.out)["way"] == way
    assert not list(programs.folder.glob("stepped*"))


def test_fabric_launches_a_closure_and_returns_its_result(opted_in):
    source = """
        import lightning, torch

        if __name__ == "__main__":
            weigh = lambda rank: 10.0 * (rank + 1)

            def total(fabric):
                return fabric.all_reduce(torch.tensor(weigh(fabric.global_rank)), reduce_op="sum").item()

            assert lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(total) == 30
    """
    opted_in(source, stock_says="total")
