"""Muster's figures against a script's own, and --stop-on."""

import json

import pytest

# One process with no process group, as under `--exec python train.py`.
PAUSING = """
import json, warnings
from torch.utils.data import DataLoader

class SlowDisk:
    def __reduce__(self):
        time.sleep(0.7)
        return int, ()

def train(steps, rate):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for number, batch in enumerate(DataLoader(torch.randn(8 * steps, 4), 8)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if number == 0:
            began = time.perf_counter()
        if steps > 30 and number % 20 == 19:
            torch.save(SlowDisk(), "last.pt")
        if number == 45:
            with torch.no_grad():
                for rows in DataLoader(torch.randn(10, 4)):
                    time.sleep(0.1)
        if number == 65:
            time.sleep(1.5)
    return 8 * (steps - 1) / (time.perf_counter() - began)

train(30, 0.1)
Path("own.json").write_text(json.dumps(train(80, 0.01)))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.autograd.backward(torch.ones((), requires_grad=True), grad_variables=torch.ones(()))
print(*(Path(warning.filename).name for warning in caught))
"""

TRAINER = """
import json
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
set_seed(0)
arguments = TrainingArguments(
    "trained", use_cpu=True, ddp_backend="gloo", max_steps=16, per_device_train_batch_size=2,
    gradient_accumulation_steps=2, logging_steps=1, save_steps=8, report_to=[], disable_tqdm=True,
)
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)
trainer.train()
trainer.save_model()
logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
Path(f"own.{RANK}").write_text(json.dumps(logged))
"""

LIGHTNING = """
import lightning
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, batch, index):
        loss = self.layers(batch).sum() * 0 + 3
        return loss * float("nan") if (RANK, self.global_step) == (1, 20) else loss

    def validation_step(self, batch, index):
        self.log("error", self.layers(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, accumulate_grad_batches=4,
    logger=False, enable_progress_bar=False,
)
trainer.fit(Model(), *(DataLoader(torch.randn(size, 4), 4) for size in (256, 16)))
"""


def training_in(result):
    return result.report["attempts"][-1]["training"]


def test_the_rate_and_the_wall_clock_of_a_sweeps_last_training_are_the_scripts_own(muster):
    script = muster.script(PAUSING)
    result = muster.run("--gpus", 0, "--exec", "python", script)
    assert (result.code, result.alarms) == (0, []), result.err
    training = training_in(result)
    assert (training["steps"], training["learning_rate"]) == (80, 0.01)
    assert [(one["steps"], one["learning_rate"]) for one in training["earlier"]] == [(30, 0.1)]
    own = json.loads((muster.folder / "own.json").read_text())
    assert training["samples_per_s"] == pytest.approx(own, rel=0.1)

    source = (muster.folder / "train.py").read_text().splitlines()
    longest = {}
    for part in sorted(training["wall_clock"], key=lambda part: part["seconds"]):
        longest[part["kind"]] = part
    for kind, least_s, words in (
        ("saving", 2.7, "torch.save("),
        ("evaluation", 0.9, "for rows in DataLoader("),
        ("other", 1.2, "time.sleep(1.5)"),
    ):
        assert longest[kind]["seconds"] > least_s and words in source[longest[kind]["line"] - 1]
    shown = muster("report", "last").out
    assert "chiefly saving at train.py:" in shown and "the last of 2 trainings" in shown
    assert result.out.split() == ["train.py"]  # where torch's warning points, past the hooks


def test_the_loss_of_hugging_faces_trainer_under_accumulation_is_the_one_that_it_logs(muster):
    result = muster.job(TRAINER, env={"HF_HUB_OFFLINE": "1"})
    assert (result.code, result.alarms) == (0, []), result.err
    training = training_in(result)
    assert (training["steps"], training["accumulation"], training["global_batch"]) == (16, 2, 8)
    logged = json.loads((muster.folder / "own.0").read_text())
    assert training["loss"]["scaling_known"]
    assert [p["loss"] for p in training["loss"]["points"]] == pytest.approx(logged, rel=1e-3)


def test_lightning_under_accumulation_gets_only_the_finding_of_its_bad_loss(muster):
    result = muster.job(LIGHTNING)
    assert (result.code, result.alarms) == (0, ["loss-not-finite"]), result.err
    assert "at step 21 on rank 1" in result.finding("loss-not-finite")["summary"]
    training = training_in(result)
    assert (training["steps"], training["accumulation"], training["global_batch"]) == (32, 4, 32)
    assert {point["loss"] for point in training["loss"]["points"][:20]} == {3}
    shown = muster("status", "last").out
    assert "3 at step 20, not finite from step 21" in shown


def test_stop_on_fails_a_job_that_would_never_end_and_spends_no_restart(muster):
    source = """
        join()
        model = ddp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for number in range(1, 10**9):
            rows = torch.randn(4, 4) / ((RANK, number) != (1, 150))
            optimizer.zero_grad()
            model(rows).mean().backward()
            optimizer.step()
            time.sleep(0.002)
        """
    result = muster.job(source, "--stop-on", "loss-not-finite", "--max-restarts", 2)
    assert (result.code, result.state, result.alarms) == (1, "failed", ["loss-not-finite"])
    assert len(result.report["attempts"]) == 1
    found = result.finding("loss-not-finite")
    assert found["severity"] == "error" and "step 150 on rank 1, where" in found["summary"]
    assert muster.blamed_lines(found) == {1: "model(rows).mean().backward()"}
