import random

CONFIG = {"rate": 0.1}
SHUFFLER = random.Random()


def load():
    global LOADED
    LOADED = "from a file"


class Paths:
    run = "default"


MODELS = []
LABELS = ["cat", "dog"]
