"""Log handlers whose streams or files are not where a logger's own usually are."""

import logging
import os
import sys
import warnings

import pytest
from harness import in_rank

import spawnsafe


@pytest.fixture
def logger():
    logger = logging.getLogger("imported_early")
    with warnings.catch_warnings():
        warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
        yield logger
    logger.handlers.clear()


def test_a_handler_on_a_captured_stream_that_has_since_been_replaced(logger, request):
    if sys.stderr is sys.__stderr__:
        pytest.skip("needs pytest's capture")
    logger.addHandler(handler := logging.StreamHandler())
    handler.flush = sys.stderr.flush  # as transformers does
    capfd = request.getfixturevalue("capfd")
    assert handler.stream is not sys.stderr
    in_rank(lambda: logger.warning("from the rank"))
    assert capfd.readouterr().err == "from the rank\n"


def test_a_handler_that_was_made_while_stderr_was_silenced(logger, capfd):
    with open(os.devnull, "w") as silence:
        logger.addHandler(logging.StreamHandler(silence))
        in_rank(lambda: logger.warning("from the rank"))
    assert capfd.readouterr().err == ""


def test_a_childs_import_does_not_empty_a_log_that_is_behind_another_handler(programs):
    programs.script("""
        import logging.handlers, queue, spawnsafe

        listener = logging.handlers.QueueListener(queue.Queue(), logging.FileHandler("queued.log", "w"))
        logging.root.addHandler(logging.handlers.MemoryHandler(1, target=logging.FileHandler("buffered.log", "w")))

        if __name__ == "__main__":
            for word in ("before", "after"):
                logging.error(word)
                listener.handle(logging.makeLogRecord({"msg": word}))
                (child := spawnsafe.get_context(warm=False).Process(target=int)).start()
                child.join()
    """)
    for name in ("queued.log", "buffered.log"):
        assert (programs.folder / name).read_text().split() == ["before", "after"]
