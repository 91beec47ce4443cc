"""What `settings_internals` reads is what torch's public setters have set."""

import torch
from harness import in_rank

from spawnsafe._upstream import settings_internals, torch_internals


def test_settings_without_a_getter():
    def read():
        flags = settings_internals.nnpack_enabled(), settings_internals.distributions_validate()
        return *flags, settings_internals.print_options()["precision"], settings_internals.default_device()

    def change():
        torch.distributions.Distribution.set_default_validate_args(True)  # importing the compiler turns it off
        before = read()
        torch.backends.nnpack.set_flags(False), torch.distributions.Distribution.set_default_validate_args(False)
        torch.set_printoptions(**settings_internals.print_options() | {"precision": 2})
        torch.set_default_device("meta")
        return before, read()

    assert in_rank(change) == ((True, True, 4, None), (False, False, 2, "meta"))


def test_only_changed_entries_of_a_config_count():
    from torch.fx.experimental import _config as config

    with config.patch(translation_validation_timeout=7):
        assert settings_internals.changed_configs()[config.__name__] == {"translation_validation_timeout": 7}
    assert config.__name__ not in settings_internals.changed_configs()


def test_whether_torch_was_seeded():
    def seed():
        torch.default_generator.seed()
        before = torch_internals.was_seeded()
        torch.manual_seed(1 << 60)
        return before, torch_internals.was_seeded()

    assert in_rank(seed) == (False, True)


def test_pytree_nodes():
    def register():
        from torch.utils import _pytree

        functions = (lambda pair: (list(pair), None)), (lambda parts, _: range(*parts)), None
        settings_internals.add_pytree_nodes({range: functions, list: functions})
        nodes = settings_internals.pytree_nodes()
        return _pytree.tree_leaves(range(2)), nodes[range] == functions, nodes[list] == functions

    assert in_rank(register) == ([0, 1], True, False)
