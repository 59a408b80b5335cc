"""Running a `unittest` class that is built from one of transformers' mixins."""

import unittest
from dataclasses import dataclass, field


@dataclass
class Outcome:
    passed: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # With the mixin's reason, such as a missing GPU.
    failed: dict[str, str] = field(default_factory=dict)  # With the traceback.


def run_tests(test_class, names=None):
    """Run the tests `names` of `test_class`, or all of them."""
    names = unittest.TestLoader().getTestCaseNames(test_class) if names is None else names
    result = unittest.TestResult()
    unittest.TestSuite(map(test_class, names)).run(result)

    def by_name(reports):
        tests = ((getattr(test, "test_case", test), text) for test, text in reports)  # A subtest stands for its test.
        return {test.id().rpartition(".")[2]: text for test, text in tests}

    failed = by_name([*result.errors, *result.failures])
    skipped = {name: reason for name, reason in by_name(result.skipped).items() if name not in failed}
    assert result.testsRun == len(names), failed
    return Outcome(set(names) - failed.keys() - skipped.keys(), skipped, failed)
