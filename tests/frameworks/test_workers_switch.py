"""With SPAWNSAFE=workers, the loaders of real trainers leave fork and reach the same loss."""

import pytest

DATA = """
    import os, random, torch

    SCALE = 1
    FORKS = []
    os.register_at_fork(before=lambda: FORKS.append(1))

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            x = torch.full((2,), index / 16) + torch.rand(2) * random.random()
            return {"x": x, "labels": x.sum(0, keepdim=True) * SCALE}

    def set_up():
        global SCALE
        SCALE = 3
        torch.manual_seed(0)
"""
TRAINERS = {
    "lightning": """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.loss = torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["labels"])
            return self.loss

        def train_dataloader(self):
            return torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train():
        model = Model()
        lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(model)
        return model.loss.item()
    """,
    "transformers": """
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}

    def train():
        options = TrainingArguments(
            "out", num_train_epochs=2, per_device_train_batch_size=4, dataloader_num_workers=2,
            use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )
        return Trainer(Model(2, 1), options, train_dataset=Noisy()).train().training_loss
    """,
}
MAIN = """
    if __name__ == "__main__":
        set_up()
        print(train(), len(FORKS))
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_loss_is_the_one_under_fork(programs, trainer):
    script = programs.write("main.py", DATA + TRAINERS[trainer] + MAIN)

    def loss_and_forks(switch):
        variables = {"SPAWNSAFE": switch, "HF_HUB_OFFLINE": "1"}
        return programs.python(script, env=variables, timeout=190).succeeded().out.split()[-2:]

    loss, forks = loss_and_forks("0")
    assert int(forks) >= 4
    assert loss_and_forks("workers") == [loss, "0"]
