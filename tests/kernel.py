"""Runs cells in a real Jupyter kernel, through nbclient, and returns what appeared under each."""

import os
import re
from dataclasses import dataclass

import nbformat
from harness import Programs, fail_on_leaks

_RUN = """
import sys, nbformat
from nbclient import NotebookClient

notebook = nbformat.read(sys.argv[1], 4)
NotebookClient(notebook, kernel_name="python3", timeout=300, allow_errors=True).execute()
nbformat.write(notebook, "executed.ipynb")
"""


@dataclass
class Cell:
    outputs: list
    widgets: dict  # the last state of every widget in the notebook

    def widget(self, model_id):
        """Return the state of a widget and of its children."""
        state = self.widgets[model_id]["state"]
        return [state, *(self.widget(child.removeprefix("IPY_MODEL_")) for child in state.get("children", ()))]

    def stream(self, name):
        return "".join(output.text for output in self.succeeded().outputs if output.get("name") == name)

    @property
    def out(self):
        return self.stream("stdout")

    @property
    def err(self):
        return self.stream("stderr")

    @property
    def displays(self):
        return [output.data for output in self.succeeded().outputs if output.output_type == "display_data"]

    @property
    def traceback(self):
        lines = [line for output in self.outputs for line in output.get("traceback", ())]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))

    def succeeded(self):
        assert not self.traceback, self.traceback
        return self


def run_notebook(folder, path, captures_descriptors=True, **variables):
    """Return the code cells of the notebook at `path`, as they are after running it."""
    programs = Programs(folder)
    # ipykernel leaves descriptors 1 and 2 alone if this variable is set, as it always does on Windows.
    switch = "import os; os.environ.pop('PYTEST_CURRENT_TEST')\n" * captures_descriptors
    variables = {"PYTEST_CURRENT_TEST": "1", "IPYTHONDIR": os.fspath(folder / "ipython"), **variables}
    try:
        programs.python("-c", switch + _RUN, path, env=variables, timeout=900).succeeded()
    finally:
        fail_on_leaks(programs.alive)
    notebook = nbformat.read(folder / "executed.ipynb", 4)
    widgets = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {}).get("state")
    return [Cell(cell.outputs, widgets) for cell in notebook.cells if "outputs" in cell]


def run_cells(folder, sources, **options):
    """Run the values of a dictionary as cells, in order, and return each result under the same key."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources.values()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "cells.ipynb")
    return dict(zip(sources, run_notebook(folder, "cells.ipynb", **options), strict=True))
