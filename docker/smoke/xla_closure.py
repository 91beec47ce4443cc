"""Plain torch_xla, with a closure that its own `spawn` can't send."""

from pathlib import Path

import torch
import torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp


def main() -> None:
    factor = 7

    def multiply(index: int) -> None:
        product = torch.tensor(6, device=torch_xla.device()) * factor
        print(f"{product.item()} on {product.device.type}")
        assert "libtpu.so" not in Path("/proc/self/maps").read_text()

    xmp.spawn(multiply)


if __name__ == "__main__":
    main()
