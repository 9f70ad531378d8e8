"""Two epochs of Lightning's Trainer, with two batches a step, a sanity check and validation."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.trainers.data import BATCH, Net, Stream, rows

MODEL, LAYER = "Lit", "net.head"


class Lit(lightning.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.net = Net(dropout)

    def training_step(self, batch):
        loss = self.net(**batch)
        self.log("loss", loss, on_epoch=True, batch_size=BATCH)
        return loss

    def validation_step(self, batch):
        self.log("held out", self.net(**batch), batch_size=BATCH)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(folder, resume=None, dropout=0.0, shuffle=False, stream=False, mixed=False, **extra):
    torch.manual_seed(0)
    model = extra.pop("kind", Lit)(dropout)
    # An epoch's checkpoint is written at its end, and any other right after its step.
    every_epoch = ModelCheckpoint(
        folder, "epoch-{step}", save_top_k=-1, save_on_train_epoch_end=True
    )
    every_step = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    settings = {
        "accelerator": "cpu",
        "max_steps": 6,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 1.0,
        "precision": "bf16-mixed" if mixed else None,
        "callbacks": [] if resume else [every_epoch, every_step],
        "enable_checkpointing": not resume,
        "enable_progress_bar": False,
        "logger": False,
    }
    name = resume and f"{folder}/{'' if resume % 3 else 'epoch-'}step={resume}.ckpt"
    lightning.Trainer(**settings | extra).fit(
        model,
        DataLoader(Stream() if stream else rows(), BATCH, shuffle=shuffle),
        DataLoader(rows(8), BATCH),
        ckpt_path=name,
    )
    return model
