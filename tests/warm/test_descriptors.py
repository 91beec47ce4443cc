"""What a child does with the descriptors and the folder that it is given."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import spawnsafe
from spawnsafe._platform import running_child, system

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has handles")


def test_descriptors_are_in_flight_only_until_the_reader_has_them():
    near, far = multiprocessing.Pipe()
    with near, far, open(os.devnull) as file:
        sender = threading.Thread(target=running_child.send, args=(near, [system.InheritedFile(file.fileno())]))
        sender.start()
        sender.join(0.2)
        assert sender.is_alive()
        (received,) = running_child.receive_object(far)
        sender.join()
        assert os.path.sameopenfile(received.fd, file.fileno()) and not os.get_inheritable(received.fd)
        os.close(received.fd)


@pytest.mark.parametrize("warm", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_program_that_a_worker_starts_gets_none_of_its_descriptors(warm):
    def listed(item):  # as torch starts `torch_shm_manager`
        return len(subprocess.check_output(["ls", "/dev/fd"], close_fds=False).split())

    context = spawnsafe.get_context(warm=warm)
    (count,) = DataLoader([0], None, num_workers=1, collate_fn=listed, multiprocessing_context=context)
    assert count == len(subprocess.check_output(["ls", "/dev/fd"]).split())


def test_a_worker_that_is_dropped_during_its_first_batch_leaves_no_folder(temporary_folder):
    def slow(item):
        time.sleep(0.2)
        return torch.zeros(1 << 18).share_memory_()  # torch's own way of sending it needs the folder

    loader = DataLoader([0], None, num_workers=1, collate_fn=slow, multiprocessing_context=spawnsafe.get_context())
    for _ in range(3):
        batches = iter(loader)
        time.sleep(0.1)
        del batches
    assert not list(temporary_folder.glob("pymp-*"))


def test_a_start_under_a_start_method_that_the_child_does_not_know(programs):
    source = """
        import multiprocessing
        from multiprocessing import context

        class Own(context.SpawnContext):  # as joblib's loky registers and selects its own
            _name = "own"

        if __name__ == "__main__":
            context._concrete_contexts["own"] = Own()
            multiprocessing.set_start_method("own")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply_async(abs, [-1]).get(60) == 1
    """
    programs.script(source, env={"SPAWNSAFE": "1"})
