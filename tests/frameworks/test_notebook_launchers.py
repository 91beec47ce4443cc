"""accelerate's and Lightning's launchers in a real kernel, under the opt-in.

No GPU is needed: where CUDA must have started, `torch.cuda.is_initialized` is made to say so in the kernel.
"""

import pytest
from kernel import run_cells

pytestmark = pytest.mark.timeout(900)

COMMON = """
import multiprocessing, os, socket, sys, torch
from unittest import mock

def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])

def way():
    return "spawned" if "ipykernel" not in sys.modules else "forked"

def cuda_started():
    return mock.patch("torch.cuda.is_initialized", mock.Mock(return_value=True))
"""
# The ranks see the samples 1 and 3. Only if their gradients are averaged, and their weights private, do both end at -2.
ACCELERATE = {
    "set-up": COMMON
    + """
from accelerate import Accelerator, notebook_launcher
from accelerate.state import AcceleratorState

model = torch.nn.Linear(1, 1, bias=False)
loader = torch.utils.data.DataLoader(torch.tensor([[1.0], [3.0]]))
torch.set_default_dtype(torch.float64)

def train(label):
    accelerator = Accelerator(cpu=True)
    torch.nn.init.zeros_(model.weight)
    wrapped, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), loader)
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(wrapped(batch).sum())
        optimizer.step()
    print(label, way(), model.weight.item(), torch.get_default_dtype())

def launch(function, *args):
    notebook_launcher(function, args, num_processes=2, use_port=free_port())
""",
    "fresh": "launch(train, 'rank')",
    "trial": "train('trial')",
    "after a trial": "launch(train, 'rank')\nprint('parent', model.weight.item(), Accelerator(cpu=True).num_processes)",
    "prepared in a cell": "loader = Accelerator(cpu=True).prepare(loader)\nlaunch(train, 'rank')",
    "fork fallback": "launch(lambda _: train('rank'), (number for number in []))",
    "global accelerator": "accelerator = Accelerator(cpu=True)\nlaunch(lambda: print(accelerator.num_processes))",
    "uninstalled": "import spawnsafe\nspawnsafe.uninstall()\nlaunch(train, 'rank')",
    "cuda": """
spawnsafe.install()
AcceleratorState._reset_state(True)
with cuda_started():
    launch(lambda: print(way()))
""",
}
LIGHTNING = {
    "set-up": COMMON
    + """
import lightning, pytorch_lightning

def fit(package, strategy):
    class Mean(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            print(way())
            return (self.value - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    os.environ["MASTER_PORT"] = free_port()
    trainer = package.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(model := Mean(), torch.utils.data.DataLoader([1.0, 3.0]))
    print(model.value.item())
""",
    "ddp_notebook": "fit(lightning, 'ddp_notebook')",
    "ddp_notebook after cuda": "with cuda_started():\n    fit(lightning, 'ddp_notebook')",
    "ddp_spawn": "fit(pytorch_lightning, 'ddp_spawn')",
    "fabric": """
seen = torch.zeros(())

def total(fabric):
    seen.add_(fabric.global_rank + 1)
    return fabric.all_reduce(seen.clone(), reduce_op="sum").item()

os.environ["MASTER_PORT"] = free_port()
print(lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(total), seen.item())
""",
    "uninstalled": "import spawnsafe\nspawnsafe.uninstall()\nfit(lightning, 'ddp_spawn')",
}


def lines(cell):
    return [line for line in cell.out.splitlines() if not line.startswith(("Launching", "[Gloo]"))]


def test_accelerate_forks_until_it_would_refuse_or_fail(tmp_path):
    cells = run_cells(tmp_path, ACCELERATE, SPAWNSAFE="1", OMP_NUM_THREADS="1")
    assert lines(cells["fresh"]) == ["rank forked -2.0 torch.float64"] * 2
    assert lines(cells["after a trial"]) == ["rank spawned -2.0 torch.float64"] * 2 + ["parent -4.0 1"]
    assert lines(cells["prepared in a cell"]) == ["rank spawned -2.0 torch.float64"] * 2
    assert lines(cells["fork fallback"]) == ["rank forked -2.0 torch.float64"] * 2
    assert "has no attribute `num_processes`" in cells["global accelerator"].traceback
    assert "Restart your notebook" in cells["uninstalled"].traceback
    assert lines(cells["cuda"]) == ["spawned"] * 2


def test_lightning_forks_until_it_would_refuse_or_fail(tmp_path):
    cells = run_cells(tmp_path, LIGHTNING, SPAWNSAFE="1", SPAWNSAFE_FORK="never", OMP_NUM_THREADS="1")
    assert lines(cells["ddp_notebook"]) == ["forked", "forked", "2.0"]
    assert lines(cells["ddp_notebook after cuda"]) == lines(cells["ddp_spawn"]) == ["spawned", "spawned", "2.0"]
    assert lines(cells["fabric"]) == ["3.0 0.0"]
    assert "not compatible with an interactive environment" in cells["uninstalled"].traceback


def test_both_frameworks_use_the_group_that_backend_has_made(programs):
    programs.script("""
        import spawnsafe, torch

        def work(rank):
            import accelerate, lightning

            fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
            fabric.launch()
            gathered = accelerate.Accelerator(cpu=True).gather(torch.tensor([rank]))
            return fabric.global_rank, fabric.all_reduce(torch.ones(()), reduce_op="sum").item(), gathered.tolist()

        if __name__ == "__main__":
            assert spawnsafe.run(work, nprocs=2, backend="gloo") == [(0, 2, [0, 1]), (1, 2, [0, 1])]
    """)
