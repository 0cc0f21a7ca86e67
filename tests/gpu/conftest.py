"""The fixtures of tests/second_device.py, and the process in which the simulated device lives."""

import functools
import multiprocessing
import os

import pytest
import second_device
import torch
from _pytest.runner import runtestprotocol
from triton_kit import DEVICE, HAS_GPU


@pytest.fixture
def simulated():
    """The simulated device, for a test that counts what is done there or limits its memory."""
    if HAS_GPU:
        pytest.skip("the simulated device would hide the real one")
    return second_device.install()


@pytest.fixture
def device(request):
    """The GPU, or else the simulated device, on which the test must then leave no float64 and give no bad index."""
    if HAS_GPU:
        yield DEVICE
        return
    with second_device.watch() as usage:
        yield request.getfixturevalue("simulated")
    sites = sorted(usage.float64.keys() - {"elsewhere"})
    assert not sites, f"float64 at {sites}"
    assert not usage.assertions


def _serve(session, connection):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    items = {item.nodeid: item for item in session.items}
    while True:
        reports = runtestprotocol(items[connection.recv()], log=False)
        connection.send([report._to_json() for report in reports])


@functools.cache
def _worker(session):
    """A fork of this process, which runs the tests that it is sent until this one ends."""
    ours, theirs = multiprocessing.Pipe()
    if os.fork() == 0:
        try:
            ours.close()
            _serve(session, theirs)
        finally:
            os._exit(0)
    theirs.close()
    return ours


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    is_ours = item.path.is_relative_to(os.path.dirname(__file__))
    if HAS_GPU or not is_ours or {"device", "simulated"}.isdisjoint(item.fixturenames):
        return None
    item.session._setupstate.teardown_exact(None)  # no fixture is open on both sides of the fork
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    worker = _worker(item.session)
    try:
        worker.send(item.nodeid)
        reports = [pytest.TestReport._from_json(report) for report in worker.recv()]
    except (EOFError, ConnectionError):
        _worker.cache_clear()
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", "Its process died.", "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
