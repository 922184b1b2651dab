"""Silent failures and their correct look-alikes, really run. jobs/silent_trainings.py has them."""

import re

import pytest

from small_trainings import judged, measured_in

CORRECT = (
    "batches_with_no_label",
    "scaler_finds_its_scale",
    "scaler_probes_often",
    "scaler_drops_bad_batches",
    "adversarial_steps_on_the_input",
    "sharpness_aware_steps",
    "gradients_clipped_for_each_sample",
    "generator_and_critic",
    "optimizer_with_a_closure",
    "own_seeds_and_no_ddp",
    "one_loss_over_all_ranks_and_no_ddp",
    "tokens_at_own_offsets",
    "one_grid_and_sharded_targets",
    "replay_buffer_that_fills",
    "replay_buffer_allocated_beforehand",
    "growth_that_slows",
    "outputs_kept_for_an_epoch",
    "one_large_allocation_late",
    "cache_in_its_first_epoch",
    "cache_of_shuffled_shards",
    "saved_and_renamed",
    "saved_in_turn",
    "saved_under_a_lock",
    "saved_at_the_end_of_a_file",
    "saved_in_memory",
    "saved_to_nowhere",
    "saved_by_rank",
    "centre_of_all_batches",
    "centre_broadcast_by_ddp",
    "centre_shared_now_and_then",
    "queue_of_each_rank",
    "batch_norm_of_each_rank",
    "spectral_norm",
    "sweep_in_one_process",
    "second_stage_with_a_new_optimizer",
)
# For each code, its trainings, with a pattern of the finding's words.
FAULTY = {
    "loss-not-finite": {
        "nan_in_one_sample": "NaN at step 21 on rank 1, where the model's input already held",
        "nan_while_the_audit_rests": "infinite at step 300 on rank 1, although .* was finite",
        "nan_early_in_an_accumulation": "step 9 on rank 1,.* rank 0 followed from step 10",
        "nan_from_a_gradient": "step 21 on ranks 0, 1,.* the gradients of step 20",
    },
    "steps-skipped": {
        "scaler_never_steps": "100 steps in a row from step 1,",
        "scaler_stops_late": "100 steps in a row from step 201,",
        "scaler_stops_a_fused_optimizer": "80 steps in a row from step 21,",
    },
    "gradients-discarded": {
        "model_cleared_in_each_batch": r"silent_trainings.py:\d+ .* of 3 of the 4 batches",
        "zeroed_in_each_batch": "of 3 of the 4 batches",
        "cleared_in_each_batch_with_a_scaler": "of 1 of the 2 batches",
        "cleared_before_the_step": "the model learns nothing",
    },
    "data-duplicated": {
        "one_seed_and_no_ddp": "the same losses",
        "tokens_at_the_same_offsets": "the same inputs",
    },
    "memory-grows": {
        "outputs_kept_in_a_list": r"ranks 0, 1 on the host grows by (1|1\.\d+|0\.9\d+) MiB",
        "one_rank_keeps_arrays_now_and_then": "of rank 1 on the host .* would run out near step",
        "graphs_kept_for_one_epoch": "ranks 0, 1 on the host grows",
    },
    "checkpoint-race": {
        "saved_through_a_file": r"opened.pt with torch.save at silent_trainings.py:\d+",
        "saved_a_moment_apart": "late.pt with torch.save",
        "saved_by_safetensors": "model.safetensors with safetensors at silent_trainings.py",
        "saved_by_numpy": "weight.npy with numpy.save at silent_trainings.py",
        "saved_by_numpy_as_an_archive": "all.npz with numpy.savez at silent_trainings.py",
    },
    "buffers-diverged": {
        "centre_of_each_ranks_batch": "1.centre began the same",
        "codebook_drawn_by_each_rank": "1.codebook .* from the start",
    },
    "input-bound": {"loader_slow_at_the_end": r"from about step 5\d\d"},
}
# These tiny steps are really slowed in such ways on a busy machine.
OF_TIMING = ("extra-collectives", "straggler")


# In one process, so that the job runs once.
pytestmark = pytest.mark.xdist_group("audit_silent")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return measured_in(tmp_path_factory.mktemp("silent"), "silent_trainings.py")


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_look_alike_gets_no_finding(folder, name):
    training, findings = judged(folder, name)
    assert training.steps >= 10
    assert [found for found in findings if found.code not in OF_TIMING] == []


@pytest.mark.parametrize(("code", "name"), [(c, name) for c in FAULTY for name in FAULTY[c]])
def test_a_silent_failure_gets_its_finding_and_no_other(folder, code, name):
    findings = [found for found in judged(folder, name)[1] if found.code not in OF_TIMING]
    assert [found.code for found in findings] == [code]
    [found] = findings
    assert re.search(FAULTY[code][name], " ".join([found.summary, *found.evidence]))
    assert code == "memory-grows" or found.sites[0].file.endswith("trainings.py")


def test_batches_whose_gradients_are_discarded_are_no_part_of_the_global_batch(folder):
    training, _ = judged(folder, "model_cleared_in_each_batch")
    assert (training.global_batch, training.accumulation) == (2, 1)


def test_a_new_model_begins_a_new_training_and_a_new_optimizer_does_not(folder):
    sweep, _ = judged(folder, "sweep_in_one_process")
    assert (sweep.steps, sweep.learning_rate) == (80, 0.01)
    assert [(one.steps, one.learning_rate) for one in sweep.earlier] == [(80, 0.1)]
    staged, _ = judged(folder, "second_stage_with_a_new_optimizer")
    assert (staged.steps, len(staged.earlier)) == (80, 0)


def test_the_rate_follows_a_batch_that_changes(folder):
    grown, _ = judged(folder, "batch_that_grows")
    assert grown.steady_samples_per_s * grown.step.total_s == pytest.approx(5, rel=0.03)
    assert judged(folder, "steps_of_two_sizes_in_turn")[0].global_batch == 6
