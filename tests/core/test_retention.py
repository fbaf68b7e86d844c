import math

from hypothesis import given
from hypothesis import strategies as st

from tunefork import tune
from tunefork._core import events
from tunefork._core.rules import Keep, Rules
from tunefork._executors.simulated import Step
from tunefork._runner.simulation import simulate
from tunefork.tune.schedulers import FIFOScheduler, PopulationBasedTraining
from tunefork.tune.search import BasicVariantGenerator


def kept(curves, keep, metric="score", repeats=1):
    """Run a trial for each curve, saving at every step. Gives each trial's steps that still have a checkpoint."""
    waiting = iter(curves)

    def program(config, weights):
        for score in next(waiting):
            if score is None:
                raise RuntimeError("failed")
            yield Step({"score": score, "loss": score}, weights=1)

    rules = Rules(
        space={},
        searcher=BasicVariantGenerator(),
        scheduler=FIFOScheduler(),
        metric=metric,
        mode="max" if metric else None,
        num_samples=len(curves) // repeats,
        repeats=repeats,
        keep=keep,
    )
    return [[s.clock.step for s in t.checkpoints] for t in simulate(rules, program).state.trials.values()]


def test_without_a_limit_all_are_kept():
    assert kept([[3, 1, 2]], Keep()) == [[1, 2, 3]]


def test_without_a_score_the_newest_are_kept():
    assert kept([[9, 1, 2, 3]], Keep(per_trial=2), metric=None) == [[3, 4]]


def test_by_score_the_best_are_kept_and_the_latest():
    assert kept([[5, 1, 9, 2, 7]], Keep(2, score="loss", mode="min"), metric=None) == [[2, 4, 5]]


def test_nan_ranks_last():
    assert kept([[math.nan, 1, math.nan, 0]], Keep(1, score="score")) == [[2, 4]]


def test_the_experiments_best_outlives_a_trials_limit_until_it_is_beaten():
    assert kept([[1, 8, 2], [1, 3, 2]], Keep(per_trial=1)) == [[2, 3], [3]]
    assert kept([[1, 8, 2], [1, 9, 2]], Keep(per_trial=1)) == [[3], [2, 3]]


def test_200_poor_trials_keep_no_more_than_the_total():
    curves = [[0, (number * 37) % 200] for number in range(200)]
    left = kept(curves, Keep(per_trial=1, total=3))
    assert sorted(curve[1] for curve, steps in zip(curves, left, strict=True) for _ in steps) == [
        197,
        198,
        199,
    ]


def test_the_peak_and_the_best_ending_both_outlive_the_total():
    assert kept([[9, 6], [1, 7], [8, 2]], Keep(total=1)) == [[1], [2], []]


def test_the_best_by_the_checkpoint_score_outlives_the_total_too():
    assert kept([[5, 1, 9, 4, 9]], Keep(total=1, score="loss", mode="min")) == [[2, 3, 5]]


def test_a_winner_that_ends_in_nan_keeps_the_checkpoint_that_ranks_it():
    assert kept([[9, 1], [7, math.nan], [2, 3]], Keep(total=4))[1][0] == 1


def test_among_repeats_the_best_groups_best_trial_keeps_its_checkpoint():
    assert kept([[9], [0], [6], [5], [8], [1]], Keep(total=1), repeats=2) == [[1], [], [1], [], [], []]


def test_a_failed_trial_keeps_the_checkpoint_it_would_resume_from():
    assert kept([[1, 2, None], [8, 9]], Keep(total=1)) == [[2], [2]]


@given(st.integers(0, 99), st.integers(1, 4), st.booleans(), st.sampled_from([Keep(1), Keep(total=1)]))
def test_pbt_never_loses_a_checkpoint_that_a_paused_trial_or_an_exploit_needs(seed, workers, synch, keep):
    starts = []

    def program(config, weights):
        starts.append(weights)
        for step in range(weights or 0, 8):
            yield Step({"score": config["lr"] * (step + 1)}, 1 + config["lr"], step + 1)

    space = {"lr": tune.uniform(0, 1)}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=space, synch=synch
    )
    rules = Rules(
        space=space,
        searcher=BasicVariantGenerator(),
        scheduler=scheduler,
        metric="score",
        mode="max",
        seed=seed,
        num_samples=5,
        keep=keep,
    )
    run = simulate(rules, program, workers)
    assert starts.count(None) == 5 and (run.state.takeovers or not synch)
    in_use, deleted = {}, set()
    for event in run.events:
        if isinstance(event, events.AttemptStarted):
            in_use[event.trial] = event.checkpoint
        elif isinstance(event, events.AttemptEnded):
            del in_use[event.trial]
        elif isinstance(event, events.CheckpointDeleted):
            deleted.add((event.trial, event.checkpoint))
        assert deleted.isdisjoint(in_use.values())
    assert sum(len(trial.checkpoints) for trial in run.state.trials.values()) <= (2 if keep.total else 7)
