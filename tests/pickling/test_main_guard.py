"""What guards a launch. Only a doubtful verdict may be wrong, since an import then settles it."""

import pytest

VERDICT = """
from spawnsafe._project.main_script import current

def launch():
    print(current().guard.name.lower())
"""
START = "from verdict import launch\n"
ASKS = "import multiprocessing, os, sys\n" + START
CALL = "import helper\nhelper.start()\n"
# The script, its helper module, and the verdict.
LAYOUTS = {
    "a guard": (START + "if __name__ == '__main__':\n    launch()\n", "", "certain"),
    "after a guard": (START + "if __name__ == '__main__':\n    pass\nlaunch()\n", "", "none"),
    "no guard": (CALL, START + "def start():\n    launch()\n", "none"),
    "a helper's tests are about something else": (
        CALL,
        ASKS + "def start():\n    if len(os.environ.get('DATA', 'x')):\n        launch()\n"
        "if __name__ == '__main__':\n    start()\n",
        "none",
    ),
    "the script asks a library about something else": (
        ASKS + "os.environ['MASTER_PORT'] = '1'\nif os.cpu_count():\n    launch()\n",
        "",
        "none",
    ),
    "the helper asks": (
        CALL,
        ASKS + "def start():\n    if multiprocessing.parent_process() is None:\n        launch()\n",
        "doubtful",
    ),
    "the helper returns early": (
        CALL,
        ASKS + "def start():\n    if sys.modules['__main__'].__name__ != '__main__':\n        return\n    launch()\n",
        "doubtful",
    ),
    "the helper looks at the function": (
        "import helper\nhelper.start(lambda: 0)\n",
        START + "def start(fn):\n    ours = fn.__module__ == '__main__'\n    ours and launch()\n",
        "doubtful",
    ),
    "the helper sets a variable": (
        CALL,
        ASKS
        + "def start():\n    if 'STARTED' not in os.environ:\n        os.environ['STARTED'] = '1'\n        launch()\n",
        "doubtful",
    ),
    "a third module knows": (
        CALL,
        START + "from role import is_first as go\ndef start():\n    if go():\n        launch()\n",
        "doubtful",
    ),
    "the script tests a helper's flag": (
        START + "from role import FIRST\nif FIRST:\n    launch()\n",
        "",
        "doubtful",
    ),
    "an installed library asks": (
        "import sys\nsys.path.append('site-packages')\nimport starter\nstarter.start()\n",
        "",
        "doubtful",
    ),
    "lines were added above the guard": (
        START + "source = open(__file__).read()\nopen(__file__, 'w').write('# note\\n' * 3 + source)\n"
        "if __name__ == '__main__':\n    launch()\n",
        "",
        "certain",
    ),
    "an unguarded script is edited between two launches": (
        START + "for _ in range(2):\n    launch()\n    source = open(__file__).read()\n"
        "    open(__file__, 'w').write('# note\\n' * 3 + source)\n",
        "",
        "none\nnone",
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_guard_is_judged_from_the_stack(programs, layout):
    script, helper, verdict = LAYOUTS[layout]
    programs.write("verdict.py", VERDICT)
    programs.write("helper.py", helper)
    programs.write("site-packages/starter.py", LAYOUTS["the helper asks"][1])
    programs.write(
        "role.py",
        """
        import multiprocessing
        FIRST = multiprocessing.current_process().name == "MainProcess"
        def is_first():
            return FIRST
        """,
    )
    assert programs.script(script).out.splitlines() == verdict.splitlines()
