import pathlib

import numpy
import options
import tools
from torch.utils.data import DataLoader

if __name__ == "__main__":
    import imported_first
    import only_for_the_parent

    only_for_the_parent.RESULTS.write(b"kept")
    pathlib.Path("default.pt").write_text("an earlier run's")
    options.CONFIG["rate"], options.Paths.run = 0.5, "second"
    print(options.LABELS)
    import chosen_by_options
    import registers_a_model
    import registers_a_type  # noqa: F401

    options.LABELS.append("background")

    def collate(indices):
        return chosen_by_options.read(indices), str(numpy.dtype("pixel")), repr(registers_a_model.Layers())

    print(*DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
    print(pathlib.Path("default.pt").read_bytes(), sorted(path.name for path in pathlib.Path().glob("default.*")))

    def first(_):
        return repr((imported_first.dtype(), imported_first.Model.FIRST))

    print(*DataLoader(range(1), num_workers=1, collate_fn=first, multiprocessing_context=tools.context()))
    print(pathlib.Path("results").read_bytes())
