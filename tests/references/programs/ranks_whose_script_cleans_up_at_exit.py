import atexit
import os
import shutil
import tempfile
import threading

import tools

FOLDER, NAMED = tempfile.mkdtemp(dir="."), tempfile.mkdtemp(prefix="named", dir=".")
atexit.register(lambda: shutil.rmtree(FOLDER))
atexit.register(shutil.rmtree, NAMED)
DONE = threading.Event()
threading.Thread(target=DONE.wait).start()

if __name__ == "__main__":
    try:
        tools.launch(lambda rank: tools.report(rank, os.path.isdir(FOLDER)))
    finally:
        DONE.set()
    print(os.path.isdir(FOLDER), sum(name.startswith("named") for name in os.listdir()))
