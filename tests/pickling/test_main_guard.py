"""When a child imports the script. The guess that an import would launch again must never be wrong."""

import pytest

VERDICT = """
from spawnsafe._project.main_script import reimportable

def launch():
    print("by value" if reimportable() is None else "imported")
"""
START = "from verdict import launch\n"
ASKS = "import multiprocessing, os, sys\n" + START
CALL = "import helper\nhelper.start()\n"
# The script, its helper module, and what happens to the script.
LAYOUTS = {
    "no guard": (CALL, START + "def start():\n    launch()\n", "by value"),
    "a helper's tests are about something else": (
        CALL,
        ASKS + "def start():\n    if len(os.environ.get('DATA', 'x')):\n        launch()\n"
        "if __name__ == '__main__':\n    start()\n",
        "by value",
    ),
    "the helper asks": (
        CALL,
        ASKS + "def start():\n    if multiprocessing.parent_process() is None:\n        launch()\n",
        "imported",
    ),
    "the helper returns early": (
        CALL,
        ASKS + "def start():\n    if sys.modules['__main__'].__name__ != '__main__':\n        return\n    launch()\n",
        "imported",
    ),
    "the helper looks at the function": (
        "import helper\nhelper.start(lambda: 0)\n",
        START + "def start(fn):\n    ours = fn.__module__ == '__main__'\n    ours and launch()\n",
        "imported",
    ),
    "the helper sets a variable": (
        CALL,
        ASKS
        + "def start():\n    if 'STARTED' not in os.environ:\n        os.environ['STARTED'] = '1'\n        launch()\n",
        "imported",
    ),
    "a third module knows": (
        CALL,
        START + "from role import is_first as go\ndef start():\n    if go():\n        launch()\n",
        "imported",
    ),
    "the script tests a helper's flag": (
        START + "from role import FIRST\nif FIRST:\n    launch()\n",
        "",
        "imported",
    ),
    "an installed library asks": (
        "import sys\nsys.path.append('site-packages')\nimport starter\nstarter.start()\n",
        "",
        "imported",
    ),
    "lines were added above the guard": (
        START + "source = open(__file__).read()\nopen(__file__, 'w').write('# note\\n' * 3 + source)\n"
        "if __name__ == '__main__':\n    launch()\n",
        "",
        "imported",
    ),
    "an unguarded script is edited between two launches": (
        START + "for _ in range(2):\n    launch()\n    source = open(__file__).read()\n"
        "    open(__file__, 'w').write('# note\\n' * 3 + source)\n",
        "",
        "by value\nby value",
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_script_is_imported_unless_that_surely_launches(programs, layout):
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
