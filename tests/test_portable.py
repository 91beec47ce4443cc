import copy
import multiprocessing
import pickle
import threading

import pytest

import spawnsafe


@spawnsafe.portable
def decorated(x):
    """Words."""
    return x + 1


def test_plain_pickle_accepts_it_in_another_process(programs):
    offset, guard = 5, threading.Lock()

    @spawnsafe.portable
    def countdown(n):
        with guard:
            pass
        return offset if n == 0 else countdown(n - 1)

    namespace = {"__name__": "nowhere", "SCALE": 3}
    exec("def scale(x):\n    return x * SCALE", namespace)
    calls = pickle.dumps([countdown, decorated, spawnsafe.portable(namespace["scale"])], 2)
    (programs.folder / "calls").write_bytes(calls)
    program = f"""
        import pickle, sys
        sys.path.append({__file__.rpartition("/")[0]!r})
        print([call(2) for call in pickle.load(open("calls", "rb"))])
    """
    assert programs.script(program).out == "[5, 3, 6]\n"


def test_it_behaves_like_the_function():
    class Owner:
        @spawnsafe.portable
        def me(self):
            return self

    owner = Owner()
    assert owner.me() is owner and copy.deepcopy(decorated) is decorated is spawnsafe.portable(decorated)
    assert (decorated.__name__, decorated.__doc__, decorated(1)) == ("decorated", "Words.", 2)
    with pytest.raises(TypeError, match="takes a callable"):
        spawnsafe.portable(3)


def test_manager_proxy_travels_as_under_plain_pickle():
    with multiprocessing.get_context("spawn").Manager() as manager:
        board = manager.list([1])
        assert pickle.loads(pickle.dumps(spawnsafe.portable(lambda: board[0])))() == 1


def test_culprit_is_named():
    feed = (x for x in ())
    with pytest.raises(spawnsafe.PreflightError, match="closure variable feed"):
        pickle.dumps(spawnsafe.portable(lambda: feed))


def test_it_keeps_sharing_under_torchs_own_launcher(programs):
    programs.script("""
        import torch, spawnsafe

        if __name__ == "__main__":
            seen, outbox = torch.zeros(1), torch.multiprocessing.get_context("spawn").SimpleQueue()
            torch.multiprocessing.spawn(spawnsafe.portable(lambda rank: outbox.put(seen.add_(1).item())))
            assert outbox.get() == seen.item() == 1
    """)
