"""What a failed launch raises: short, and caught by every `except` clause that catches torch's error."""

import logging
import pickle
import socket
import struct
import time
import traceback

import pytest
from harness import REPOSITORY
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import spawnsafe


@pytest.fixture(autouse=True)
def warm(monkeypatch):
    monkeypatch.setenv("SPAWNSAFE_WARM", "1")


def test_the_ranks_traceback_is_printed_once_among_two_frames_of_ours():
    def look_up(rank):
        return {}["label"]

    with pytest.raises(ProcessRaisedException) as caught:
        spawnsafe.spawn(look_up)
    printed = "".join(traceback.format_exception(caught.value))
    assert printed.count("KeyError: 'label'") == printed.count("in look_up") == 1
    assert printed.count(f'File "{REPOSITORY / "spawnsafe"}') <= 2
    assert "-- Process 0 terminated with the following error:" in printed
    assert type(caught.value.__cause__) is KeyError


@pytest.mark.parametrize("caught_as", [TypeError, ProcessRaisedException])
def test_a_wrong_number_of_arguments_is_caught_either_way(caught_as):
    with pytest.raises(caught_as, match="can't be called") as caught:
        spawnsafe.spawn(lambda rank: None, (1,))
    assert type(caught.value.__cause__) is TypeError
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("caught_as", [spawnsafe.PreflightError, TypeError])
def test_a_refusal_is_caught_as_torchs_error_too(caught_as):
    with pytest.raises(caught_as) as caught:
        spawnsafe.spawn(lambda rank, _: None, ((n for n in ()),), fork="never")
    assert caught.value.report.culprits[0].path == "args[0]"


@pytest.mark.slow
def test_a_failure_to_load_is_caught_as_torchs_error_too():
    with pytest.raises(ProcessExitedException) as caught:
        spawnsafe.spawn(lambda rank, _: None, (FailsToLoad(),), fork="never")
    assert isinstance(caught.value, spawnsafe.PreflightError) and caught.value.exit_code == 1


def test_torch_logs_the_ranks_that_are_stopped():
    records, log = [], logging.getLogger("torch.multiprocessing.spawn")
    log.addFilter(keep := lambda record: records.append(record.getMessage()))
    try:
        context = spawnsafe.spawn(lambda rank: time.sleep(600) if rank else 1 / 0, nprocs=2, join=False)
        with pytest.raises(ProcessRaisedException):
            context.join()
    finally:
        log.removeFilter(keep)
    assert records == [f"Terminating process {context.pids()[1]} via signal SIGTERM"]


@pytest.mark.linux
def test_a_ranks_own_dropped_connection_is_the_cause():
    def work(rank):
        if rank:
            time.sleep(1)
            raise ValueError("later")
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            with server.accept()[0] as served:
                served.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.recv(1)

    with pytest.raises(ProcessRaisedException, match="ConnectionResetError") as caught:
        spawnsafe.spawn(work, nprocs=2)
    assert caught.value.error_index == 0


def test_a_timeout_does_not_take_a_rank_that_is_starting_for_one_that_has_ended():
    with pytest.raises(TimeoutError) as caught:
        spawnsafe.spawn(print, nprocs=2, timeout=0, warm=True)
    assert "Rank" in str(caught.value) and "Already ended" not in str(caught.value)
