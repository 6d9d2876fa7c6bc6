"""A pytest plugin that skips what imports fused-dense, where its guard has left it out."""

import re

import pytest

LEFT_OUT = re.compile(r"(?m)^E .*(apex-fused-dense, which was left out|named 'apex\._dense')")


def _skip_if_left_out():
    report = yield
    found = report.failed and LEFT_OUT.search(str(report.longrepr))
    if found:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, found[1])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from _skip_if_left_out())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return (yield from _skip_if_left_out())
