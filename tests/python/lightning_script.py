"""Runs each recipe under "ddp" and under "gradkv" on two workers, and compares the outcomes."""

import sys
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader

from gradkv.lightning import GradKVStrategy
from gradkv.torch._sync.gradient import Gradient

FOLDER, ACCELERATOR = Path(sys.argv[1]), sys.argv[2]
DEVICES = 2 if ACCELERATOR == "cpu" else torch.cuda.device_count()
BACKEND = {"accelerator": ACCELERATOR, "devices": DEVICES}
FETCH = mock.patch.object(Gradient, "_fetch", autospec=True, side_effect=Gradient._fetch).start()


def batches():
    return DataLoader(torch.randn(20, 4, generator=torch.Generator().manual_seed(0)), 2)


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.figures = nn.Linear(4, 8), nn.Linear(8, 4), []

    def forward(self, batch):
        return (self.second(self.first(batch).tanh()).float() - 3 * batch).square().mean()

    def training_step(self, batch):
        self.figures.append((loss := self(batch)).item())
        return loss

    def on_train_start(self):
        FETCH.reset_mock()

    def on_train_end(self):
        assert not FETCH.called, "a gradient was gathered"

    def on_before_optimizer_step(self, optimizer):
        gradients = [each.grad for each in optimizer.param_groups[0]["params"]]
        self.figures.append(nn.utils.get_total_norm(gradients).item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self(batch))
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()

    def configure_optimizers(self):
        first = torch.optim.AdamW(self.first.parameters(), 0.01, eps=1e-3)
        return first, torch.optim.SGD(self.second.parameters(), 0.1, momentum=0.5)


def fit(strategy, model, epochs=2, resume=None, **options):
    if model.automatic_optimization:
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    quiet |= {"enable_checkpointing": False}
    chosen = GradKVStrategy() if resume and strategy == "gradkv" else strategy
    trainer = lightning.Trainer(strategy=chosen, max_epochs=epochs, **BACKEND, **quiet, **options)
    trainer.fit(model, batches(), ckpt_path=resume)
    state = trainer.optimizers[0].state_dict()["state"]
    assert (type(state[0]["exp_avg"]) is torch.Tensor) == (strategy == "ddp")
    return trainer, (model.state_dict(), model.figures, state)


def resumed(strategy):
    """From the other strategy's checkpoint, and then a second fit."""
    trainer, _ = fit({"ddp": "gradkv", "gradkv": "ddp"}[strategy], Automatic(), epochs=1)
    trainer.save_checkpoint(path := FOLDER / f"{strategy}.ckpt")
    trainer, _ = fit(strategy, model := Automatic(), resume=path)
    if trainer.is_global_zero:  # The model is the script's own again.
        model(torch.ones(4)).backward()
        model.zero_grad()
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, batches())
    return model.state_dict(), model.figures


def with_fabric(strategy, apart):
    chosen = GradKVStrategy(broadcast_buffers=False) if apart and strategy == "gradkv" else strategy
    fabric = lightning.Fabric(strategy=chosen, **BACKEND)
    fabric.launch()
    trained = Automatic()
    if apart:  # A fit ends with the averaging off.
        fit(strategy, trained, epochs=1)
        trained.zero_grad()
    bare = nn.Sequential(trained.first, nn.Tanh())
    inner = torch.optim.AdamW(bare.parameters(), 0.01, eps=1e-3)
    if apart:
        model, optimizer = fabric.setup_module(bare), fabric.setup_optimizers(inner)
    else:
        model, optimizer = fabric.setup(bare, inner)
    norms = []
    FETCH.reset_mock()
    for number, batch in enumerate(fabric.setup_dataloaders(batches())):
        with fabric.no_backward_sync(model, enabled=number % 2 == 1):
            fabric.backward(model(batch).square().sum())
        if number % 2 == 0:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.3).item())
            optimizer.step()
            optimizer.zero_grad()
    assert not FETCH.called, "a gradient was gathered"
    state = optimizer.state_dict()["state"]
    assert (type(state[0]["exp_avg"]) is torch.Tensor) == (strategy == "ddp")
    return bare.state_dict(), norms, state


HALF = "bf16-mixed" if ACCELERATOR == "cpu" else "16-mixed"
RECIPES = {
    "automatic": lambda s: fit(s, Automatic())[1],
    "mixed": lambda s: fit(s, Automatic(), precision=HALF)[1],
    "manual": lambda s: fit(s, Manual())[1],
    "swa": lambda s: fit(s, Automatic(), 3, callbacks=StochasticWeightAveraging(0.01, 1))[1],
    "resumed": resumed,
    "fabric": lambda s: with_fabric(s, apart=False),
    "fabric-apart": lambda s: with_fabric(s, apart=True),
}

for name in sys.argv[3:] or RECIPES:
    ddps, ours = map(RECIPES[name], ["ddp", "gradkv"])
    torch.testing.assert_close(ours, ddps, rtol=1e-4, atol=1e-5, check_device=False)
    print(name, "agrees", flush=True)
