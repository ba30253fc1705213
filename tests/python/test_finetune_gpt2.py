"""The fine-tuning example, on a tiny random model that needs no download."""

import contextlib
import io
import json
import re
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist
from hugging_face_support import fresh_accelerate, tiny_gpt2

from support.torch_workers import on_workers, rank

ROOT = Path(__file__).resolve().parents[2]


def save_model(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer({token: id_ for id_, token in enumerate(tokens)}, []).save_pretrained(folder)
    tiny_gpt2().save_pretrained(folder)


@pytest.mark.parametrize(("peer", "more"), [("--zero", []), ("--ddp", ["--lora"])])
@on_workers(2)
def test_it_follows_ddp_and_fails_when_it_does_not(peer, more, tmp_path):
    example = runpy.run_path(str(ROOT / "client/examples/finetune_gpt2.py"))
    report = tmp_path / "ddp.json"

    def run(*flags):
        words = ["--model", tmp_path, "--text", ROOT / "LICENSE", "--steps", 8, *flags, *more]
        with fresh_accelerate(), contextlib.redirect_stdout(io.StringIO()) as output:
            example["run"](example["parse_arguments"]([str(word) for word in words]))
        return output.getvalue()

    if rank() == 0:
        save_model(tmp_path)
    dist.barrier()
    run(peer, "--report", report)
    dist.barrier()
    output = run("--compare", report)
    if rank() != 0:
        assert "worker" not in output
        return

    rows = re.findall(r"^(DDP|gradkv) +worker (\d) +([\d.]+) -> ([\d.]+) .* MiB$", output, re.M)
    assert [row[:2] for row in rows] == [(way, r) for way in ("DDP", "gradkv") for r in "01"]
    assert all(float(after) < float(before) or more for _, _, before, after in rows)
    assert float(re.search(r"in any step: (.*)", output)[1]) < 1e-5

    ddps, other = (json.loads(report.read_text()) for _ in range(2))
    other[0]["memory"]["optimizer state"] += 1 << 20
    with pytest.raises(SystemExit, match="do not share the optimizer state"):
        example["compare"](other, ddps)
    other[1]["losses"][-1] += 2e-3
    with pytest.raises(SystemExit, match="from DDP's"):
        example["compare"](other, ddps)
