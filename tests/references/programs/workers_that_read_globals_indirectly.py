import builtins
import functools
import importlib
import sys
import types

import numpy
import plugins
import tables
import tools
from tables import Augmentation, Split, mean, root
from torch.utils.data import DataLoader

BY_MODULE = numpy.zeros(100_000)


class Records:
    def __init__(self):
        self.records = [{"boxes": [[n]]} for n in range(1500)]
        self.transform = types.SimpleNamespace(steps=[types.SimpleNamespace(steps=[tables.Lookup()])])
        self.registry = {**dict.fromkeys(range(3000), abs), "last": tables.registered}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr((self.transform.steps[0].steps[0](), self.registry["last"]()))


def by_name(_):
    return repr(importlib.import_module("plug" + "ins".lower()).look())


def by_a_late_import(_):
    import never_imported

    return repr(never_imported.look())


class Builder:
    def __call__(self, _):
        return repr(getattr(sys.modules[self.__module__], "by_module".upper())[-1])


def small_things(_):
    own = Augmentation.__scale__, Augmentation.settings(), Split.TRAIN.files, mean(), root(), tables.__registry__
    return repr((own, numpy.number_type, numpy.zeros(1).dtype, builtins.SEED))


if __name__ == "__main__":
    tables.FOR_TRANSFORM[-1] = tables.FOR_REGISTRY[-1] = plugins.TABLE[-1] = tables.MEAN[0] = 5
    Augmentation.__scale__, Augmentation.settings()["crop"], Split.TRAIN.files = 2, 96, ["a"]
    tables.__registry__["a"], tables.ROOT = 1, "real"
    root.cache_clear()
    numpy.number_type = int
    numpy.zeros = functools.partial(numpy.zeros, dtype="f4")
    builtins.SEED = 3
    BY_MODULE[-1] = tables.RECORDS[-1]["label"] = 5
    tables.ARGUMENTS, tables.LABELS = types.SimpleNamespace(size=4), {"a": 1}
    import imported_late

    collates = by_name, small_things, by_a_late_import, Builder(), imported_late.Sizes()
    for dataset, collate in [(Records(), None), *((range(1), each) for each in collates)]:
        print(*DataLoader(dataset, num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
