"""TorchTPU. This follows its source and has never run on a TPU. It must not import torch_tpu, which starts libtpu."""

from spawnsafe._parent import process_group

# Each rank sees only its own chip, as `tpu:0`.
process_group.bound_by_variables.add("tpu")
