import atexit
import os
import shutil
import tempfile

import tools

FOLDER, NAMED = tempfile.mkdtemp(dir="."), tempfile.mkdtemp(prefix="named", dir=".")
atexit.register(lambda: shutil.rmtree(FOLDER))
atexit.register(shutil.rmtree, NAMED)

if __name__ == "__main__":
    tools.launch(lambda rank: tools.report(rank, os.path.isdir(FOLDER)))
    print(os.path.isdir(FOLDER), sum(name.startswith("named") for name in os.listdir()))
