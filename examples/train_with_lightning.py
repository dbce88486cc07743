"""AdamLRSFN in Lightning, with gradient accumulation. Needs `pip install lrsfn[lightning]`."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsfn
from lrsfn.integrations.lightning import RecordCallback


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch, index):
        x, y = batch
        return nn.functional.mse_loss(self.model(x), y)

    def configure_optimizers(self):
        return lrsfn.AdamLRSFN(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(1024, 16)
    y = x[:, :1].sin() + x[:, 1:2]
    module = Regression()
    print(f"loss before: {module.training_step((x, y), 0):.4f}")
    trainer = L.Trainer(
        max_epochs=5,
        accumulate_grad_batches=2,
        callbacks=[RecordCallback()],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True))
    print(f"loss after: {module.training_step((x, y), 0):.4f}")
