import os

import tools

assert not os.path.exists("run"), "this experiment exists already"
os.mkdir("run")

if __name__ == "__main__":
    tools.launch(lambda rank: tools.report(rank, os.listdir("run")))
