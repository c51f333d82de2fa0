"""Batches from several runs."""

import itertools
from collections import Counter

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import AsyncMixture, Source
from rollstream.pipeline.training import supply

from ..support.feeds import config, task, training_config
from ..support.inference import conversation
from ..support.world import eventually


def half_right(project, name):
    """A task that only its first rollout gets right."""
    return task(f"try: os.mkdir('{project.path}/{name}'); say('ok')\nexcept OSError: say('no')")


async def test_batches_keep_the_weights_and_each_run_has_its_own_tasks_and_rewards(inference, workers):
    from_file = workers.project.config(["say('ok')", "say('no')"], "file", feeds=["trainer"])
    chats = training_config(inference(), name="chats", rollouts=1)
    sources = [Source(from_file, weight=2), Source(chats, tasks=itertools.repeat(conversation(10)))]
    async with AsyncMixture(sources, 2) as mixture:
        batches = [await mixture.batch(step) for step in range(3)]
        await mixture.ack()
    groups = [group for batch in batches for group in batch]
    assert [[group.policy_versions for group in batch] for batch in batches] == [[(n, n)] * 2 for n in range(3)]
    assert Counter((it.run, it.traces[0].reward) for it in groups) == {("file", 1): 2, ("file", 0): 2, ("chats", 1): 2}
    for name in ("file", "chats"):
        assert (await workers.until(lambda status: status.closed, name)).cancelled == 0


async def test_groups_with_equal_rewards_are_replaced_until_the_tasks_run_out(workers):
    tasks = [task(), half_right(workers.project, "a"), task("os._exit(1)"), half_right(workers.project, "b"), task()]
    async with AsyncMixture([Source(config(), tasks=tasks)], 2, drop_equal=True) as mixture:
        assert [sorted(it.reward for it in group.traces) for group in await mixture.batch(0)] == [[0, 1]] * 2
        assert (mixture.equal, mixture.ended) == (2, False)
        assert (await mixture.batch(1), mixture.equal, mixture.ended) == ([], 3, True)


@pytest.mark.parametrize(
    ("step", "words"), [(1, "its rewards were all equal"), (5, r"versions, \(1, 1\)"), (0, r"versions, \(1, 1\)")]
)
async def test_a_run_whose_groups_are_never_of_use_is_an_error(inference, workers, monkeypatch, caplog, step, words):
    monkeypatch.setattr(supply, "MOST_USELESS_GROUPS", 1)
    source = Source(training_config(inference(version="1")), tasks=itertools.repeat(conversation(10)))
    async with AsyncMixture([source], 1, drop_equal=step == 1) as mixture:
        with pytest.raises(UsageError, match=words):
            await mixture.batch(step)
    assert ("submitted at version 5, but sampled by version 1" in caplog.text) == (step == 5)


async def test_the_stragglers_of_an_oversampled_batch_are_cancelled(inference, workers):
    server = inference(tokens_a_step=5)
    tasks = itertools.cycle([conversation(10**5), conversation(10), conversation(10)])
    async with AsyncMixture([Source(training_config(server), tasks=tasks)], 2, oversample=1.5) as mixture:
        for step in range(2):
            assert [len(it.last_reply) for group in await mixture.batch(step) for it in group.traces] == [10] * 4
            await workers.until(lambda status, step=step: status.cancelled == 2 * (step + 1))
        await eventually(lambda: not server.open_calls)
        assert (await workers.status()).total == 12


async def test_later_batches_are_sampled_while_the_trainer_trains_but_none_that_would_be_stale(inference, workers):
    server = inference(version="0")
    source = Source(training_config(server, rollouts=1), tasks=itertools.repeat(conversation(10)))
    async with AsyncMixture([source], 2, max_staleness=1) as mixture:
        await mixture.batch(0)
        assert (await workers.until(lambda status: status.scored == 4)).total == 4
        await mixture.pause()
        server.resume(version=1)
        await mixture.unpause(1)
        assert (await workers.until(lambda status: status.scored == 6)).total == 6
        server.resume(version=2)
        assert ([it.policy_versions for it in await mixture.batch(2)], mixture.stale) == ([(1, 1)] * 2, 2)


async def test_a_restart_gets_the_batch_again_unless_it_rewinds_past_it(inference, workers):
    server = inference(version="3")

    async def first_batch(step, rewind=False):
        with pytest.raises(KeyboardInterrupt) as stopped:
            async with AsyncMixture([Source(training_config(server), tasks=[conversation(10)] * 9)], 1) as mixture:
                await mixture.rewind(step) if rewind else None
                await workers.until(lambda status: not status.paused)
                raise KeyboardInterrupt(*await mixture.batch(step))
        return stopped.value.args[0]

    assert (await first_batch(3)).id == (await first_batch(3)).id
    server.resume(version=1)
    assert (await first_batch(1, rewind=True)).policy_versions == (1, 1)


@pytest.mark.parametrize(
    ("sources", "options", "words"),
    [
        ([], {}, "one or more Source"),
        ([Source(config(), weight=0)], {}, "weight above 0"),
        ([Source(config())] * 2, {}, "both named 'run'"),
        ([Source(config(rollouts=1))], {"drop_equal": True}, "would drop every group"),
        ([Source(config())], {"oversample": 0.5}, "from 1 to 100"),
        ([Source(config())], {"max_staleness": None}, "max_staleness must be an int"),
    ],
)
def test_settings_that_cannot_work_are_refused(sources, options, words):
    with pytest.raises(UsageError, match=words):
        AsyncMixture(sources, 4, **options)


async def test_a_source_with_no_tasks_is_an_error(workers):
    async with AsyncMixture([Source(config())], 1) as mixture:
        with pytest.raises(UsageError, match=r"set taskset\.path, or give the tasks"):
            await mixture.batch(0)
