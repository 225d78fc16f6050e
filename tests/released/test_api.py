"""A program that was written against a release keeps working."""

import pytest

from tests.released.surface import facts, released


def breaks(old, new):
    """What is gone, and what is newly demanded of something that was there."""
    gone = {fact for fact in old - new if " requires " not in fact}
    demanded = {fact for fact in new - old if " requires " in fact and fact.split()[0] in old}
    return sorted(gone | demanded)


def test_nothing_that_was_released_is_gone_or_stricter():
    assert breaks(released(), facts()) == []


def test_every_addition_is_deliberate():
    assert sorted(facts() - released()) == [], "Run: python -m tests.released.surface"


@pytest.mark.parametrize(
    "fact",
    [
        "phaseo_async.Agent.run takes input at 0",
        "phaseo_async.Options key max_steps",
        "phaseo_async.TextDelta.delta",
        "phaseo_async.AgentTimeoutError is TimeoutError",
        "event run.suspended RunSuspended",
        "code pause_expired",
        "route POST /runs/{run_id}/cancel",
        "command phaseo-async runs list --json",
    ],
)
def test_a_removal_is_noticed(fact):
    assert breaks(released(), released() - {fact}) == [fact]


def test_a_new_demand_is_noticed():
    demands = ["phaseo_async.Agent.run requires owner", "phaseo_async.stores.Store requires vacuum"]
    assert breaks(released(), released() | {*demands}) == demands
