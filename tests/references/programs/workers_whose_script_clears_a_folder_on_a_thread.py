import os
import pathlib
import shutil
import threading

import tools
from torch.utils.data import DataLoader

cleaner = threading.Thread(target=lambda: shutil.rmtree("run", ignore_errors=True))
cleaner.start()
cleaner.join()
os.makedirs("run", exist_ok=True)


def collate(indices):
    return os.listdir("run"), indices


if __name__ == "__main__":
    pathlib.Path("run/checkpoint").write_text("weights")
    for batch in DataLoader(range(2), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()):
        print(batch)
