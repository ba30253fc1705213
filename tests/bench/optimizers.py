"""Muon shared out, and state in bf16 and 8 bits, beside their peers. Run it under torchrun.

muon     a training step under gradkv and under DDP, with the memory of each
round    one exchange and update with AdamW, beside the update alone in bitsandbytes and torchao
quality  a small language model's held-out loss, by the state's format and the seed
"""

import statistics
from pathlib import Path

import models
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from turns import held_bytes, in_turns, parser_for, report, run_part

import gradkv
from gradkv.torch import DistributedOptimizer
from support import shapes

FORMATS = ("fp32", "bf16", "8bit")
TEXT = Path("/usr/share/wordnet/data.noun")


def muon_way(name, width):
    torch.manual_seed(0)
    model = module = models.Gpt2(50257, 1024, width)
    batch = torch.randint(50257, (2, models.TOKENS), generator=torch.manual_seed(dist.get_rank()))
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    rest = [each for each in model.parameters() if not any(each is m for m in matrices)]
    optimizers = [torch.optim.Muon(matrices, 1e-3), torch.optim.AdamW(rest, 1e-4, fused=True)]
    if name == "gradkv":
        store = gradkv.create("local")
        optimizers = [DistributedOptimizer(each, model, store) for each in optimizers]
    elif name == "DDP":
        module = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step():
        model.zero_grad()
        module(batch).backward()
        if name != "alone":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()

    return model, step


def muon(options):
    made, held = {}, {}
    for name in ("alone", "DDP", "gradkv"):
        before = held_bytes()
        model, step = made[name] = muon_way(name, options.width)
        step(), step()
        held[name] = round((held_bytes() - before) / sum(p.numel() for p in model.parameters()), 1)
    ms = in_turns({name: step for name, (_, step) in made.items()}, options.turns)
    start, ddps, ours = (nn.utils.parameters_to_vector(m.parameters()) for m, _ in made.values())
    error = (torch.dist(ours, ddps) / torch.dist(start, ddps)).item()
    assert error < 0.02, f"the weights are {error:.2g} of their movement away from DDP's"
    added = {name: ms[name][1] - ms["alone"][1] for name in ms}
    report(ms=ms, added_share=added["gradkv"] / added["DDP"], bytes_a_parameter=held, error=error)


def one_round(options):
    import bitsandbytes
    import torchao.optim

    sizes, ways, state = shapes.resnet50_sizes(), {}, {}
    keys = list(range(len(sizes)))
    for name in FORMATS:
        kv = gradkv.create("local", name=name)
        weights = kv.init_shared(keys, [torch.randn(size) for size in sizes])
        gradients = [torch.from_dlpack(kv.empty(size)).normal_() for size in sizes]
        kv.set_optimizer(gradkv.AdamW(state_dtype=name))
        ways[name] = lambda kv=kv, g=gradients, w=weights: kv.pushpull(keys, g, out=w)
        dist.all_reduce(held := torch.tensor(kv.memory()[0]["optimizer_state"]))
        state[name] = round(held.item() / sum(sizes), 3)
    # Each worker updates half, and the peers' exchange is left out.
    for name, kind in [("bitsandbytes", bitsandbytes.optim), ("torchao", torchao.optim)]:
        half = [nn.Parameter(torch.randn(size // dist.get_world_size())) for size in sizes]
        for each in half:
            each.grad = torch.randn_like(each)
        ways[name] = kind.AdamW8bit(half).step
    report(ms=in_turns(ways, options.turns), state_bytes_a_parameter=state)


class LanguageModel(nn.Module):
    CONTEXT, WIDTH = 64, 128

    def __init__(self):
        super().__init__()
        self.bytes, self.places = (nn.Embedding(n, self.WIDTH) for n in (256, self.CONTEXT))
        layers = [
            nn.TransformerEncoderLayer(
                self.WIDTH, 4, 4 * self.WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        ]
        self.layers, self.norm = nn.ModuleList(layers), nn.LayerNorm(self.WIDTH)
        self.head = nn.Linear(self.WIDTH, 256)

    def forward(self, text):
        x = self.bytes(text[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(self.CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return functional.cross_entropy(
            self.head(self.norm(x)).flatten(0, 1), text[:, 1:].flatten()
        )


def held_out_loss(name, seed, steps, passages):
    import bitsandbytes

    torch.manual_seed(seed)
    model = module = LanguageModel()
    if name == "bitsandbytes":
        module = DistributedDataParallel(model)
        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), 3e-3)
    else:
        inner = torch.optim.AdamW(model.parameters(), 3e-3)
        optimizer = DistributedOptimizer(inner, model, state_dtype=name)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 20, 1 - t / steps))
    torch.manual_seed(100 * seed + dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        module(passages[512:][torch.randint(len(passages) - 512, (8,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return round(model(passages[:512]).item(), 4)


def quality(options):
    glosses = b"".join(line.partition(b"| ")[2] for line in TEXT.read_bytes().splitlines(True))
    length = LanguageModel.CONTEXT + 1
    passages = torch.frombuffer(bytearray(glosses), dtype=torch.uint8).unfold(0, length, length)
    passages = passages[torch.randperm(len(passages), generator=torch.manual_seed(0))].long()
    for name in (*FORMATS, "bitsandbytes"):
        losses = [held_out_loss(name, seed, options.steps, passages) for seed in range(3)]
        report(state=name, losses=losses, mean=round(statistics.mean(losses), 4))


def main():
    parts = {"muon": muon, "round": one_round, "quality": quality}
    parser = parser_for(__doc__, parts, turns=9)
    parser.add_argument("--width", type=int, default=192, help="of Muon's model")
    parser.add_argument("--steps", type=int, default=300, help="of the language model")
    run_part(parts, parser.parse_args())


if __name__ == "__main__":
    main()
