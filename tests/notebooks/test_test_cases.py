"""A `unittest.TestCase` method launches a closure over `self`."""

import unittest

import pytest
from torch.multiprocessing import ProcessRaisedException

import spawnsafe


class TestUnderPytest(unittest.TestCase):
    def test_a_rank_has_the_fixtures_and_assertions_but_not_the_clean_ups(self):
        self.offset = 10
        self.addCleanup(list, (number for number in []))

        def work(rank):
            with self.subTest(rank=rank):
                self.assertEqual(rank + self.offset, 11)

        with pytest.raises(ProcessRaisedException, match="AssertionError: 10 != 11"):
            spawnsafe.spawn(work, fork="never", warm=True)


def test_under_unittests_own_runner():
    class Case(unittest.IsolatedAsyncioTestCase):
        async def test(self):
            self.answer = 42
            with self.subTest():
                self.assertEqual(spawnsafe.run(lambda rank: self.answer, fork="never", warm=True), [42])

    result = unittest.TextTestRunner().run(Case("test"))
    assert result.testsRun == 1 and result.wasSuccessful(), result.errors
