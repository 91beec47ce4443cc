import decimal
import os

import tools

# Only an import of the script gives a child this setting.
decimal.DefaultContext.prec = 5 if os.path.exists("top_level.py") else 6
import top_level  # noqa: E402


def task(_):
    return top_level.read(), __name__, decimal.DefaultContext.prec


if __name__ == "__main__":
    top_level.overrule()
    with tools.context().Pool(2) as pool:
        print(*pool.map(task, range(2)), sep="\n")
