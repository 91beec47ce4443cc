"""Makes torch_xla start TEST_CHIPS real processes on the CPU, where it would start one.

Import it in the parent and in the children. Each process has a runtime of its own, so there are no collectives.
Ranks must wait for each other: nothing else keeps one worker of the pool from taking two chips in turn.
"""

import os

import torch_xla
from torch_xla import runtime
from torch_xla.experimental import plugins


class CpuChips(plugins.DevicePlugin):
    def physical_chip_count(self):
        return int(os.environ["TEST_CHIPS"])

    def configure_single_process(self):
        pass

    def configure_multiprocess(self, chip, count):
        if os.environ.get("TEST_BUSY_CHIP") == str(chip):
            raise RuntimeError(f"chip {chip} is busy")
        runtime._ORDINAL, runtime._WORLD_SIZE = chip, count
        torch_xla._XLAC._xla_get_device_ordinal = lambda device: chip


plugins._plugin_registry["CPU"] = CpuChips()
plugins.using_dynamic_plugins = lambda: "TEST_CHIPS" in os.environ
