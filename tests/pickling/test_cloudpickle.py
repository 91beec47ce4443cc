"""Whatever cloudpickle can send, we send with the same behaviour. Its registry of modules holds for us too."""

import pickle
from pathlib import Path

import cloudpickle
import pytest
from harness import in_rank
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports

IMPORTS = """
import abc, array, collections, contextlib, dataclasses, decimal, enum, functools, io, itertools, logging, operator
import re, sys, types, typing, weakref, xml.dom.minidom
"""
# Each defines the function NEW in terms of the function OLD. Its result shows how the things between them behave.
LAYERS = Path(__file__).with_name("layers.txt").read_text().split("---")


def define(layers):
    """Return the last function of a chain, which is made as in a notebook's cell."""
    cell = {"__name__": "__main__"}
    exec(f"{IMPORTS}\nf0 = lambda x: x", cell)
    for depth, layer in enumerate(layers):
        exec(LAYERS[layer].replace("OLD", f"f{depth}").replace("NEW", f"f{depth + 1}"), cell)
    return cell[f"f{len(layers)}"]


def behaviour(function):
    """Call a function, or what a pickle holds, twice."""
    try:
        function = pickle.loads(function) if type(function) is bytes else function
        return repr([function(1), function(2)])
    except Exception as error:
        return f"raises {error!r}"


def in_a_file(obj):
    payload = Packer(obj, Destination.BYTES, ReceiverImports(None)).pack()
    assert not payload.culprits
    return payload.stream.getvalue()


@pytest.mark.slow
@settings(
    max_examples=2,
    phases=[Phase.generate],  # shrinking would take a launch for each step
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.lists(st.integers(0, len(LAYERS) - 1), min_size=2, max_size=4), min_size=25, max_size=25))
def test_code_behaves_as_through_cloudpickle(chains):
    chains = [*([layer] for layer in range(len(LAYERS))), *chains]
    # Each way gets its own definitions, since a class that a process has already is not loaded again.
    sent = [(define(chain), in_a_file(define(chain)), cloudpickle.dumps(define(chain))) for chain in chains]
    found = in_rank(lambda sent: [list(map(behaviour, ways)) for ways in sent], sent)
    for chain, (as_argument, from_file, theirs) in zip(chains, found, strict=True):
        source = "".join(LAYERS[layer] for layer in chain)
        assert as_argument == from_file == behaviour(define(chain)) and "raises" not in from_file, source
        assert (theirs == from_file) == ("cloudpickle differs" not in source), source


def test_a_module_that_is_registered_by_value(programs):
    programs.write("shapes/__init__.py", "")
    source = "GAIN = {}\ndef scale(x):\n    return GAIN * x\nclass Box:\n    def size(self):\n        return {}"
    programs.write("shapes/flat.py", source.format(2, "'first'"))
    programs.write("reader.py", "import shapes.flat, torch\nf, box = torch.load('saved', weights_only=False)")
    programs.script("""
        import pathlib, cloudpickle, spawnsafe

        def use(rank, scale, box):
            return scale(1), box.size()

        if __name__ == "__main__":
            import shapes.flat
            cloudpickle.register_pickle_by_value(shapes)
            shapes.flat.GAIN = 3
            sent = shapes.flat.scale, shapes.flat.Box()
            spawnsafe.save(sent, "saved")
            pathlib.Path(shapes.flat.__file__).write_text("raise SystemExit('imported')")
            assert spawnsafe.run(use, sent) == [(3, "first")]
            with spawnsafe.get_context(warm=False).Pool(1) as pool:
                assert pool.apply(use, (0, *sent)) == (3, "first")
    """)
    programs.write("shapes/flat.py", source.format(50, "'a later version'"))
    assert programs.script("from reader import f, box\nprint(f(1), box.size())").out == "3 first\n"


def test_a_registered_module_that_the_script_imports_has_the_parents_state(programs):
    programs.write("flat.py", "GAIN = 2\nclass Box:\n    def size(self):\n        return GAIN")
    programs.script("""
        import cloudpickle, flat, spawnsafe
        cloudpickle.register_pickle_by_value(flat)

        def use(box, results):
            results.put((isinstance(box, flat.Box), box.size(), flat.GAIN))

        if __name__ == "__main__":
            flat.GAIN, context = 3, spawnsafe.get_context(warm=False)
            context.Process(target=use, args=(flat.Box(), results := context.Queue())).start()
            assert results.get(timeout=60) == (True, 3, 3)
    """)
