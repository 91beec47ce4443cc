"""TorchTPU. This follows its source and has never run on a TPU. It must not import torch_tpu, which starts libtpu."""

import torch

from spawnsafe._parent import process_group

# Each rank sees only its own chip, as `tpu:0`.
process_group.bound_by_variables.add("tpu")
# From torch 2.11, `torch.tpu.device_count` raises for every caller but torch.
process_group.device_counters["tpu"] = lambda: torch.accelerator.device_count()
