"""Pyro's constrained parameters hold weak references, and its schedulers hold closures."""

import torch


def test_scheduler_and_parameters_are_saved_and_used_by_another_program(programs):
    programs.script("""
        import pyro, torch, spawnsafe

        width = pyro.param("width", torch.tensor(2.0), constraint=torch.distributions.constraints.positive)
        options = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 1.0}, "lr_lambda": lambda step: 0.1**step}
        schedule = pyro.optim.LambdaLR(options)
        schedule([width.unconstrained()])
        spawnsafe.save((schedule, width), "pyro.pt")
    """)
    schedule, width = torch.load(programs.folder / "pyro.pt", weights_only=False)
    schedule.step()
    assert width.item() == 2 and schedule.optim_objs[width.unconstrained()].get_last_lr() == [0.1]
