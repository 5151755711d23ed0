"""What a site's history must not do to an estimate. The figures are made up, as multiples of estimates."""

import random
from dataclasses import replace

import pytest

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import GIB
from cumulus_predictor import Workload, estimate
from cumulus_predictor.correction.evidence import Scope
from cumulus_predictor.correction.features import QUANTITIES
from cumulus_predictor.correction.site import FORMS, SiteModel, SiteRun
from cumulus_predictor.estimation import unlearned
from cumulus_predictor.learning.refitting import forget, refit_now
from cumulus_predictor.plan import Plan

BERT = Workload(model="distilbert-base-uncased", batch_size=8, sequence_length=128, gpu="h100")


def job(batch_size, **changes):
    usual = {"model": "distilgpt2", "sequence_length": 256, "gpu": "h100", "torch_version": "2.9"}
    return Workload(batch_size=batch_size, **usual | changes)


def computed(workload):
    return unlearned([Plan(workload)])[0]


def ran(workload, factor=1.0, /, **changes):
    sizes = {f"{name}_bytes": round(factor * getattr(computed(workload), f"{name}_bytes")) for name in QUANTITIES}
    return Profile(**{"gpu_name": workload.gpu, "workload": workload.to_dict(), **sizes, **changes})


def learn(profiles):
    History().add(profiles)
    return refit_now()


def test_nothing_is_learned_from_runs_of_an_unknown_length():
    open_length = [job(size, sequence_length=None) for size in (2, 4, 6, 8, 10)]
    profiles = [ran(replace(item, sequence_length=256), workload=item.to_dict()) for item in open_length]
    assert learn(profiles).profiles == 0
    for workload in (job(4, sequence_length=1024), open_length[1], job(12), BERT):
        assert estimate(workload) == computed(workload)


def test_a_run_with_an_assumed_precision_says_nothing_of_a_job_that_states_one():
    assert learn([ran(job(size), 1.3) for size in (4, 6, 8, 10)]).adopted
    for stated in (job(4, weights_dtype="fp32"), job(5, weights_dtype="fp32")):
        assert estimate(stated) == computed(stated)


@pytest.mark.parametrize("factor", [0.6, 1.3])
def test_what_is_learned_reaches_only_its_family_stack_gpu_and_release(factor):
    profiles = [ran(job(size), factor) for size in (8, 12, 16, 20)]
    assert learn(profiles).adopted
    others = [job(10, lora_rank=8), job(10, gpu_count=2), job(10, gpu="l40s"), job(10, torch_version="2.6")]
    for other in (replace(BERT, torch_version="2.9"), *others):
        assert estimate(other) == computed(other)
    before, after = computed(job(10)), estimate(job(10))
    assert (after.device_bytes > before.device_bytes) == (factor > 1)
    assert set(after.learned_from) == {profile.id for profile in profiles}
    assert after.breakdown["weights"] == before.breakdown["weights"]
    assert after.allocated_bytes >= before.allocated_bytes
    assert after.required_bytes >= before.required_bytes
    anywhere = job(10, gpu=None)
    assert estimate(anywhere).device_bytes >= computed(anywhere).device_bytes


def test_a_family_that_was_right_is_not_moved_by_another():
    right = [ran(replace(BERT, torch_version="2.9"))]
    assert learn([*right, *(ran(job(size), 1.4) for size in range(2, 9))]).adopted
    other = replace(BERT, torch_version="2.9", batch_size=16)
    assert estimate(other) == computed(other)


def test_a_larger_context_is_learned_as_so_many_bytes_and_not_as_a_share():
    assert learn([ran(job(size), device_bytes=computed(job(size)).device_bytes + GIB) for size in range(1, 7)]).adopted
    assert estimate(job(64)).device_bytes - computed(job(64)).device_bytes == pytest.approx(GIB, rel=0.02)


def test_scatter_around_the_estimates_teaches_nothing():
    draw = random.Random(0)
    assert not learn([ran(job(size), draw.uniform(0.99, 1.01)) for size in range(1, 13)]).adopted


def test_no_trees_can_break_an_estimates_floors():
    draw, scope, base = random.Random(0), Scope.of(Plan(job(4))), computed(job(4))
    for _ in range(300):
        errors = {name: draw.uniform(-1, 1) for name in draw.sample(QUANTITIES, draw.randint(1, 3))}
        trees = {name: [error] for name, error in errors.items()}
        model = SiteModel(form=draw.choice(FORMS), trees=trees, runs=[SiteRun("run", scope, errors)])
        moved = model.corrected(base, scope, {})
        assert base.allocated_bytes <= moved.allocated_bytes <= moved.reserved_bytes < moved.device_bytes
        assert moved.allocated_bytes < moved.minimum_bytes <= moved.device_bytes < moved.required_bytes
        assert moved.required_bytes >= base.required_bytes
        assert sum(moved.breakdown.values()) == moved.device_bytes
        assert min(moved.breakdown.values()) >= 0


def test_a_miss_after_many_accurate_runs_widens_the_bound_at_once_and_more_move_the_estimate():
    accurate, missed = ([ran(job(size), factor) for size in (2, 4, 6, 8, 10)] for factor in (1, 1.2))
    learn(replace(profile, id=f"{profile.id}{n}", recorded_at=n) for n in range(10) for profile in accurate)
    before = estimate(job(7))
    History().add(missed[:1])
    widened = estimate(job(7))
    assert widened.required_bytes == pytest.approx(1.2 * before.required_bytes, rel=0.01)
    assert widened.learned_from[0] == missed[0].id
    assert estimate(job(7, model="gpt2")).required_bytes > 1.19 * computed(job(7, model="gpt2")).required_bytes
    assert learn(replace(profile, id=f"{profile.id}{n}") for n in range(6) for profile in missed).adopted
    assert estimate(job(7)).device_bytes == pytest.approx(1.2 * before.device_bytes, rel=0.02)


def test_running_out_of_memory_widens_the_bound_of_a_larger_batch():
    limit = computed(job(4)).required_bytes
    History().add([Profile(gpu_name="h100", workload=job(4).to_dict(), oom=True, limit_bytes=limit)])
    assert estimate(job(5)).required_bytes > 1.1 * computed(job(5)).required_bytes


@pytest.mark.parametrize("size", [71234, GIB // 10])
def test_an_impossible_row_that_is_already_in_the_history_is_not_believed(size):
    History().add([Profile(gpu_name="h100", workload=job(4).to_dict(), device_bytes=size)])
    assert estimate(job(4)) == computed(job(4))


def test_removed_runs_are_forgotten_at_once():
    profiles = [ran(job(size), 1.3) for size in (4, 6, 8)]
    assert learn(profiles).adopted
    forget({profile.id for profile in profiles})
    assert estimate(job(5)) == computed(job(5))
