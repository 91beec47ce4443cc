"""Settings that a script's top makes, and that its `main()` overrules."""

import fcntl
import os
import random
import signal
import sys

os.environ.update(MODE="top", DROPPED="top")
os.chdir(os.path.dirname(os.path.abspath(__file__)))
sys.path.insert(0, "top")
random.seed(0)
signal.signal(signal.SIGHUP, lambda *_: None)
LOCK = os.open("lock", os.O_CREAT | os.O_WRONLY)
fcntl.flock(LOCK, fcntl.LOCK_EX)
FIRST_NUMBER = random.Random(0).random()


def overrule():
    os.environ["MODE"] = "main"
    del os.environ["DROPPED"]
    os.mkdir("run")
    os.chdir("run")
    sys.path.insert(0, "main")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def read():
    places = os.path.basename(os.getcwd()), sys.path[:2]
    is_seeded = random.random() == FIRST_NUMBER
    return os.environ["MODE"], os.environ.get("DROPPED"), places, is_seeded, signal.getsignal(signal.SIGHUP)
