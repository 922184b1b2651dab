import os
import sys

import lightning
import torch
from faults import misbehave
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if index == 2:
            misbehave(self.global_rank)
        loss = self.layer(batch[0]).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    # The ranks that Lightning starts run the script from the top, while rank 0 waits for them.
    if "EARLY" in os.environ:
        misbehave(int(os.environ.get("LOCAL_RANK", 0)))
    lightning.seed_everything(0)
    strategy = sys.argv[1] if sys.argv[1:] else "ddp"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, logger=False
    )
    trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(32, 4)), batch_size=4))
    trainer.save_checkpoint("trained.ckpt")
