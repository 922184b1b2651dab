"""A Lightning job that saves when it is preempted, and then resumes.

    muster submit --preemptible --gpus 1 examples/preemptible_lightning.py

Lightning turns SIGTERM into an exception at the end of the step, and OnExceptionCheckpoint saves.
"""

import argparse
import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(16, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(0.1)  # stands for a real model's work
        return nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_start(self) -> None:
        self.print(f"starting at step {self.global_step}", flush=True)

    def on_train_end(self) -> None:
        self.print(f"finished at step {self.global_step}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--cpu", action="store_true", help="stay off the GPUs, if there are any")
    options = parser.parse_args()

    # The job keeps its id when it is queued again.
    saver = OnExceptionCheckpoint(".", f"checkpoint-{os.environ.get('MUSTER_JOB_ID', 'local')}")
    trainer = lightning.Trainer(
        accelerator="cpu" if options.cpu else "auto",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        max_steps=options.steps,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    lightning.seed_everything(0)
    data = DataLoader(torch.randn(4096, 16), 32, shuffle=True)
    trainer.fit(
        Model(), data, ckpt_path=saver.ckpt_path if os.path.exists(saver.ckpt_path) else None
    )


if __name__ == "__main__":
    main()
