import pathlib

import options
import tools
from torch.utils.data import DataLoader

if __name__ == "__main__":
    pathlib.Path("default.pt").write_text("an earlier run's")
    options.CONFIG["rate"], options.Paths.run = 0.5, "second"
    import chosen_by_options
    import registers_a_model
    import registers_a_type  # noqa: F401

    def collate(indices):
        import mimetypes

        return chosen_by_options.read(indices), mimetypes.guess_type("a.shard"), repr(registers_a_model.Layers())

    print(*DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
    print(pathlib.Path("default.pt").read_bytes(), sorted(path.name for path in pathlib.Path().glob("default.*")))
