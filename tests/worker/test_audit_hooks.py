"""Real trainings, measured by the real hooks and judged by the coordinator's decisions."""

import pytest

from harness import JOBS
from small_trainings import judged, measured_in

CORRECT = (
    "distributed_sampler",
    "padded_unshuffled_shards",
    "own_dataset_on_each_rank",
    "own_augmented_dataset_on_each_rank",
    "few_distinct_samples",
    "drawn_with_replacement",
    "sharded_stream",
    "batch_sliced_by_rank",
    "same_validation_on_every_rank",
    "accumulation_with_a_scaler",
    "accumulation_with_no_loader",
    "uneven_epochs_with_join",
    "sharded_optimizer_and_a_hook",
    "two_optimizers_and_checkpointing",
    "gradients_averaged_by_hand",
    "rank_0_saves_now_and_then",
    "scripted",
    "warmed_up_on_the_first_batches",
    "many_steps",
    "row_numbers_of_each_ranks_own_shard",
    "noise_from_one_seed_beside_sharded_data",
    "cycle_that_shuffles_anew",
    "cycle_of_an_unshuffled_loader",
    "short_loader_cycled_beside_a_long_one",
    "a_new_random_pass_in_each_step",
    "epochs_of_one_batch",
)
# The code, and words of the finding.
FAULTY = {
    "wrapper_bypassed": ("replicas-diverged", "after step 1: the DDP wrapper is never called"),
    "one_rank_changes_a_weight_late": ("replicas-diverged", "first seen after step 40"),
    "one_rank_changes_a_weight_among_sparse_samples": ("replicas-diverged", "seen after step 3"),
    "no_set_epoch_in_long_epochs": ("epoch-order-repeats", "steps 1 and 201"),
    "wrapper_dropped_and_weights_reloaded_once": ("replicas-diverged", "after step 13"),
    "every_rank_shuffles_padded_text": ("data-duplicated", "went to both"),
    "no_sampler": ("data-duplicated", "the same batches"),
    "every_rank_shuffles_everything": ("data-duplicated", "went to both"),
    "every_rank_augments_everything": ("data-duplicated", "the same labels"),
    "sampler_seeded_by_rank": ("data-duplicated", "shuffle by 0 and 1"),
    "shards_overlap": ("data-duplicated", "52 of 152 samples"),
    "stream_not_sharded": ("data-duplicated", "IterableDataset"),
    "stream_not_shared_among_workers": ("data-duplicated", "get_worker_info"),
    "one_seed_and_no_loader": ("data-duplicated", "the same inputs"),
    "latents_from_one_seed_beside_sharded_data": ("data-duplicated", "loaders' batches differ"),
    "no_set_epoch_under_a_batch_sampler": ("epoch-order-repeats", "steps 1 and 17"),
    "no_set_epoch_with_lasting_workers": ("epoch-order-repeats", "DistributedSampler"),
    "no_set_epoch_on_a_stream": ("epoch-order-repeats", "the dataset"),
    "cycle_of_a_shuffled_loader": ("epoch-order-repeats", "itertools.cycle at trainings.py"),
    "first_batch_in_each_step": ("epoch-order-repeats", "next(iter(loader))"),
    "slow_data": ("input-bound", "Ranks 0, 1 wait for data"),
    "slow_data_on_one_rank": ("straggler", "its data comes late"),
    "slow_compute_on_one_rank": ("straggler", "its compute is slower"),
    "collectives_in_layers": ("extra-collectives", "20 in each step"),
}


# In one process, so that the job runs once.
pytestmark = pytest.mark.xdist_group("audit_hooks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return measured_in(tmp_path_factory.mktemp("trainings"), "trainings.py")


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_training_gets_no_finding(folder, name):
    training, findings = judged(folder, name)
    assert training.steps >= 10
    assert findings == []


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_training_gets_its_finding_and_no_other(folder, name):
    code, words = FAULTY[name]
    _, findings = judged(folder, name)
    assert [found.code for found in findings] == [code]
    [found] = findings
    assert words in " ".join([found.summary, found.remedy, *found.evidence])
    assert found.ranks == ([1] if code == "straggler" else [0, 1])
    if name != "slow_compute_on_one_rank":
        assert {site.file for site in found.sites} == {str(JOBS / "trainings.py")}


@pytest.mark.parametrize(
    ("name", "steps", "global_batch", "accumulation", "steps_per_epoch"),
    [
        ("distributed_sampler", 32, 8, 1, 16),
        ("padded_unshuffled_shards", 51, 8, 1, 17),
        ("sharded_stream", 32, 8, 1, 16),
        ("batch_sliced_by_rank", 32, 8, 1, 16),
        ("same_validation_on_every_rank", 48, 8, 1, 16),
        ("accumulation_with_a_scaler", 10, 32, 4, 10),
        ("accumulation_with_no_loader", 12, 24, 3, 0),
        ("sharded_optimizer_and_a_hook", 20, 8, 1, 0),
        ("two_optimizers_and_checkpointing", 30, 0, 1, 0),
        ("time_first", 32, 8, 1, 32),
        ("many_steps", 1200, 4, 1, 400),
        ("gradients_averaged_by_hand", 60, 8, 1, 60),
    ],
)
def test_steps_and_batches_are_counted(
    folder, name, steps, global_batch, accumulation, steps_per_epoch
):
    training, _ = judged(folder, name)
    counts = training.steps, training.global_batch, training.accumulation, training.steps_per_epoch
    assert counts == (steps, global_batch, accumulation, steps_per_epoch)


def test_known_scaling_is_undone_and_unknown_scaling_is_labelled(folder):
    loss = judged(folder, "accumulation_with_a_scaler")[0].loss
    assert loss.scaling_known and "GradScaler" in loss.scaling and "by 4" in loss.scaling
    assert [(p.step, p.samples, p.loss) for p in loss.points] == [
        (step, 32 * step, 9.0) for step in range(1, 11)
    ]
    loss = judged(folder, "accumulation_with_no_loader")[0].loss
    assert loss.points and not loss.scaling_known and "3 backward passes" in loss.scaling
    assert not judged(folder, "loss_times_the_world_size")[0].loss.scaling_known


def test_a_wait_in_ddps_broadcast_of_buffers_counts_as_waiting_for_peers(folder):
    fast, slow = judged(folder, "slow_compute_on_one_rank")[0].ranks
    assert fast.step.peers_s > fast.step.compute_s and slow.step.compute_s > slow.step.peers_s
    assert not fast.step.HasField("data_s")


def test_collectives_are_counted_by_source(folder):
    sources = judged(folder, "collectives_in_layers")[0].collectives
    assert {(s.name, s.calls_per_step, s.inherent) for s in sources} == {
        ("all_reduce", 20, False),
        ("DDP", 1, True),
    }
