"""Tiny trainings under Lightning and Hugging Face. As a script: FRAMEWORK [RANKS], with a leak."""

import sys
import time

import torch
from torch import nn

from leanloop.memory.tree import read_tree

MIB = 2**20
STEPS = 200


def samples():
    return [{"x": torch.full((4,), n / 100), "labels": torch.tensor([n % 2.0])} for n in range(64)]


class Net(nn.Module):
    def __init__(self, each_batch):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.each_batch, self.history = each_batch, []

    def forward(self, x, labels):
        self.each_batch(self)
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def lightning(options, each_batch=id, resume=None, steps=STEPS, ranks=1):
    """Returns the weights and the number of steps. Without `options`, there is no callback."""
    import lightning.pytorch as pl

    from leanloop.callbacks.lightning import MemoryCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(each_batch)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Module()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_steps=steps,
        accumulate_grad_batches=2,
        callbacks=[MemoryCallback("run", **options())] if options else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(samples(), 4), ckpt_path=resume)
    return model.net.state_dict(), trainer.global_step


def huggingface(options, each_batch=id, resume=None, steps=STEPS):
    from transformers import Trainer, TrainingArguments

    from leanloop.callbacks.huggingface import MemoryCallback

    model = Net(each_batch)
    arguments = TrainingArguments(
        "saved",
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=samples())
    if options:
        trainer.add_callback(MemoryCallback("run", **options()))
    trainer.train(resume_from_checkpoint=resume)
    return model.state_dict(), trainer.state.global_step


def leak(net):
    """Only on the last rank, so the others stop because they are told to."""
    ranks = torch.distributed
    if not ranks.is_initialized() or ranks.get_rank() == ranks.get_world_size() - 1:
        net.history.append(torch.ones(MIB))
    time.sleep(0.07)  # naming a variable takes a few looks at it, some seconds apart


if __name__ == "__main__":
    framework, ranks = sys.argv[1], int(sys.argv[2])

    def options():
        return {"memory_limit": ranks * read_tree().held + 400 * MIB, "report": False}

    globals()[framework](options, leak, **({"ranks": ranks} if framework == "lightning" else {}))
