"""Shows that each of an adapter's device syncs is needed, by removing them one at a time."""

import ast
import inspect

import pytest

import ckptstore

from . import link


def _fails(test):
    try:
        test()
    except (AssertionError, ckptstore.CheckpointError, pytest.fail.Exception):
        return True
    return False


def _spans_naming(module, names):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    named = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr in names]
    assert {node.attr for node in named} == set(names)
    return [range(node.lineno, node.end_lineno + 1) for node in named]


def assert_every_sync_is_needed(tests, module, names):
    """Every place that causes a transfer must fail a test when it causes none.

    The places must include each use in `module` of the SDK's `names`.
    """
    reaching = {}
    for test in tests:
        link.reset()
        test()
        for site in link.sites:
            reaching.setdefault(site, []).append(test)
    lines = {line for file, line in reaching if file == module.__file__}
    assert [span for span in _spans_naming(module, names) if not lines & set(span)] == []

    for site, its_tests in reaching.items():
        link.reset()
        link.cut.add(site)
        assert any(map(_fails, its_tests)), f"no test misses the sync at {site}"
