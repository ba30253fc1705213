"""A tiny random GPT-2, and workers that Accelerate may set up as it likes."""

import contextlib
import os
from unittest import mock

import torch


def tiny_gpt2():
    import transformers  # It takes seconds, and only the workers need it.

    transformers.logging.disable_progress_bar()  # A killed worker would leak the bar's lock.
    config = transformers.GPT2Config(
        vocab_size=257,
        n_positions=64,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=256,
        eos_token_id=256,
    )
    return transformers.GPT2LMHeadModel(config)


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps its settings in the process and its environment, and workers are reused."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), torch.random.fork_rng():
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
