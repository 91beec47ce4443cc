import os

import tools

with open("runs", "a") as runs:
    runs.write("the top of the script has run\n")
if os.path.exists("runs"):
    tools.launch(lambda rank: tools.report(rank, rank))
    with open("runs") as runs:
        print(runs.read())
