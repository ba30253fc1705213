"""Accelerate and Trainer give what they give with DDP: gradkv's subclasses, and set up by hand."""

import copy
import functools
from unittest import mock

import pytest
import torch
from hugging_face_support import fresh_accelerate, tiny_gpt2
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gradkv.torch import DistributedOptimizer
from gradkv.torch._sync.gradient import Gradient
from support.torch_training import assert_close, assert_ranks_agree, refused
from support.torch_workers import on_workers, rank

MAX_GRAD_NORM = 0.3
THE_FIX = "gradkv.transformers.Trainer or gradkv.accelerate.Accelerator"


def blocks():
    """Five batches of two for each of two workers, so an epoch ends within an accumulation."""
    return torch.randint(256, (20, 8), generator=torch.Generator().manual_seed(0))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def is_in_store(optimizer):
    return type(optimizer.state_dict()["state"][0]["exp_avg"]) is not torch.Tensor


@fresh_accelerate()
def accelerate_script(way, epochs, *, load=None, save=None):
    """Returns the weights, the optimizer's state and the gradients' norms."""
    from accelerate import Accelerator

    if way.startswith("subclass"):
        from gradkv.accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(rank())
    model = tiny_gpt2()
    if way == "subclass":
        optimizer, model = accelerator.prepare(adamw(model), model)
    elif way == "subclass, model first":
        model, optimizer = accelerator.prepare(model), adamw(model)
    elif way == "ddp":
        model, optimizer = accelerator.prepare(model), adamw(model)
        assert isinstance(model, DistributedDataParallel)
    else:
        model = accelerator.prepare_model(model, evaluation_mode=True)
        options = {"max_grad_norm": MAX_GRAD_NORM} if way == "max_grad_norm" else {}
        optimizer = DistributedOptimizer(adamw(model), model, average_grads=not options, **options)
        if way != "without no_sync":
            model.no_sync = optimizer.no_sync
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    optimizer, loader, scheduler = accelerator.prepare(
        optimizer, DataLoader(blocks(), 2), scheduler
    )
    if load:
        accelerator.load_state(load)

    norms = []
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                if accelerator.sync_gradients and way != "max_grad_norm":
                    norm = accelerator.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
                    norms.append(norm.item())
                optimizer.step()
                if accelerator.sync_gradients and way == "max_grad_norm":
                    norms.append(optimizer.optimizer.grad_norm)
                scheduler.step()
                optimizer.zero_grad()
    assert is_in_store(optimizer) == (way != "ddp")
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(model).state_dict(), optimizer.state_dict()["state"], norms


@functools.cache
def two_epochs_under_ddp():
    return accelerate_script("ddp", 2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("subclass", "ddp"),
        ("ddp", "subclass, model first"),
        ("average_grads", "average_grads"),
        ("max_grad_norm", "max_grad_norm"),
        ("ddp", "without no_sync"),
        ("max_grad_norm", "ddp"),
    ],
)
@on_workers(2)
def test_accelerate_accumulates_clips_schedules_saves_and_resumes(first, second, tmp_path):
    *_, early_norms = accelerate_script(first, 1, save=tmp_path)
    weights, state, norms = accelerate_script(second, 1, load=tmp_path)
    assert_close((weights, state, early_norms + norms), two_epochs_under_ddp())
    assert_ranks_agree(weights.values())
    assert len(norms) == 3
    assert min(norms) > MAX_GRAD_NORM


@pytest.mark.parametrize("multi_device", [False, True])
@on_workers(2)
def test_accelerate_joins_uneven_inputs_as_ddp_does(multi_device):
    import accelerate

    import gradkv.accelerate

    @fresh_accelerate()
    def script(module, multi_device):
        """Accelerate's own joins only on GPUs, which `multi_device` stands for."""
        settings = accelerate.DataLoaderConfiguration(even_batches=multi_device)
        accelerator = module.Accelerator(cpu=True, dataloader_config=settings)
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1)
        loader = DataLoader(blocks()[:6] / 256, 2)
        model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
        with mock.patch.object(accelerate.Accelerator, "multi_device", multi_device):
            joined = accelerator.join_uneven_inputs([model], even_batches=False)
            with joined:
                for count, batch in enumerate(loader, 1):  # noqa: B007
                    optimizer.zero_grad()
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
        assert count == 2 - rank()
        return accelerator.unwrap_model(model).state_dict()

    assert_close(script(gradkv.accelerate, multi_device), script(accelerate, True))


@fresh_accelerate()
def test_trainer_makes_its_accelerator_as_in_transformers_5_27_and_accelerate_1_16(tmp_path):
    """gradkv changes that object's class, and runs its optimizers' __init__ a second time."""
    import accelerate
    import transformers

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    stock = transformers.Trainer(model := tiny_gpt2(), arguments).accelerator
    assert type(stock) is accelerate.Accelerator
    outer = stock.prepare(inner := adamw(model))
    before = dict(vars(outer))
    type(outer).__init__(outer, inner, False, outer.scaler)
    assert vars(outer) == before | {"device_placement": False} | {
        "accelerator_state": mock.ANY,
        "gradient_state": mock.ANY,
    }


@pytest.mark.parametrize("average_grads", [False, True])
@pytest.mark.parametrize("wrapped", ["before prepare", "after prepare"])
@on_workers(2)
def test_a_model_that_prepare_has_put_in_ddp_is_refused(wrapped, average_grads):
    from accelerate import Accelerator

    def script():
        accelerator = Accelerator(cpu=True)
        model = tiny_gpt2()
        if wrapped == "after prepare":
            model = accelerator.prepare(model)
        optimizer = DistributedOptimizer(adamw(model), model, average_grads=average_grads)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.backward(model(blocks(), labels=blocks()).loss)
        optimizer.step()

    with fresh_accelerate(), refused("invalid_argument", THE_FIX):
        script()


@fresh_accelerate()
def trainer_script(way, folder, resume=None, lora=False):
    """Returns the weights, the optimizer's state and the log."""
    from transformers import Trainer, TrainingArguments

    class Library(Trainer):
        """As TRL's trainers do, it has arguments and a loss of its own."""

        def __init__(self, *args, factor, **kwargs):
            super().__init__(*args, **kwargs)
            self.factor = factor

        def compute_loss(self, *args, return_outputs=False, **kwargs):
            result = super().compute_loss(*args, return_outputs=return_outputs, **kwargs)
            return result if return_outputs else self.factor * result

    bases = [Library] * lora or [Trainer]
    if way == "subclass":
        import gradkv.transformers

        bases.insert(0, gradkv.transformers.Trainer)

    def with_lora():
        from peft import LoraConfig, get_peft_model

        return get_peft_model(tiny_gpt2(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    torch.manual_seed(rank())
    model = None if lora else tiny_gpt2()
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "greater_is_better": True}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        warmup_steps=2,
        max_grad_norm=MAX_GRAD_NORM,
        logging_steps=1,
        eval_strategy="epoch",
        save_steps=2,
        disable_tqdm=True,
        **best if lora else {},
    )
    data = [{"input_ids": block, "labels": block} for block in blocks()]
    sets = {"train_dataset": data, "eval_dataset": data[:4]}
    more = {"model_init": with_lora, "factor": 2} if lora else {}
    trainer = type("Mine", tuple(bases), {})(model, arguments, **sets, **more)
    if way not in ("ddp", "subclass"):
        if way != "without prepare_model":
            trainer.accelerator.prepare_model(model, evaluation_mode=True)
        trainer.optimizer = DistributedOptimizer(trainer.create_optimizer(), model)
        model.no_sync = trainer.optimizer.no_sync
    with mock.patch.object(Gradient, "_fetch", side_effect=AssertionError("it was gathered")):
        trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel) == (way == "ddp")
    assert is_in_store(trainer.optimizer) == (way != "ddp")
    model = copy.deepcopy(trainer.model).merge_and_unload() if lora else model
    if way == "subclass" and rank() == 0:  # As under DDP, the model is the script's own again.
        trainer.model(blocks(), labels=blocks()).loss.backward()
    figures = ("loss", "grad_norm", "learning_rate", "eval_loss")
    log = [{k: line[k] for k in figures if k in line} for line in trainer.state.log_history]
    return model.state_dict(), trainer.optimizer.state_dict()["state"], log


@on_workers(2)
def test_trainer_gives_ddps_run_and_resumes_from_either_checkpoint(tmp_path):
    expected = trainer_script("ddp", tmp_path / "ddp")
    assert_close(trainer_script("gradkv", tmp_path / "gradkv"), expected)
    assert_close(trainer_script("subclass", tmp_path / "subclass"), expected)
    for way, source in [("gradkv", "subclass"), ("subclass", "ddp"), ("ddp", "subclass")]:
        resumed = trainer_script(way, tmp_path / "resumed", tmp_path / source / "checkpoint-2")
        assert_close(resumed, expected)
        assert_ranks_agree(resumed[0].values())


@on_workers(2)
def test_trainer_mixes_in_takes_model_init_and_lora_and_loads_the_best_model(tmp_path):
    ours, ddps = (trainer_script(way, tmp_path / way, lora=True) for way in ("subclass", "ddp"))
    assert_close(ours, ddps)


@on_workers(2)
def test_trainer_set_up_by_half_is_refused(tmp_path):
    with refused("invalid_argument", THE_FIX):
        trainer_script("without prepare_model", tmp_path)
