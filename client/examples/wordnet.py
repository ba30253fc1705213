"""Learns an embedding of each of WordNet's synsets with RMSProp, and predicts held-out links.

torchrun --standalone --nproc-per-node 3 client/examples/wordnet.py

The data is WordNet 3.0, by Princeton University (https://wordnet.princeton.edu), from Debian's
wordnet-base. The model is TransE (Bordes et al., 2013): a link moves its head to near its tail.
"""

import argparse
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange

import gradkv.torch

WIDTH = 64
GLOBAL_BATCH = 1536
RIVALS = 256
LEARNING_RATE = 0.03
HELD_OUT = 3000
BLOCK = 1024

PARTS = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}

# WordNet lists most links from both ends, so a held-out one could be read off its inverse. These
# pointers are one of each pair (hypernym and not hyponym), and those that are their own inverse.
DIRECTED = ["@", "@i", "#m", "#s", "#p", ";c", ";r", ";u", "*", ">", "<", "\\"]
SYMMETRIC = ["!", "&", "+", "=", "$", "^"]
RELATIONS = {pointer: number for number, pointer in enumerate(DIRECTED + SYMMETRIC)}


def read_links(folder: Path, parts: Sequence[str]) -> tuple[int, Tensor]:
    """The number of synsets, and a row of head, relation and tail for each link between two."""
    synsets: dict[str, int] = {}
    pointers = []
    for part in parts:
        for line in (folder / f"data.{part}").read_text().splitlines():
            if line.startswith(" "):  # The licence.
                continue
            fields = line.partition("|")[0].split()
            head = synsets[PARTS[part] + fields[0]] = len(synsets)
            count = 4 + 2 * int(fields[3], 16)  # The pointers follow the synset's words.
            for at in range(count + 1, count + 1 + 4 * int(fields[count]), 4):
                if fields[at] in RELATIONS:
                    pointers.append((head, RELATIONS[fields[at]], fields[at + 2] + fields[at + 1]))
    links = set()
    for head, relation, target in pointers:
        if (tail := synsets.get(target, head)) != head:
            flip = relation >= len(DIRECTED) and tail < head
            links.add((tail, relation, head) if flip else (head, relation, tail))
    return len(synsets), torch.tensor(sorted(links))


def split(links: Tensor, held_out: int) -> tuple[Tensor, Tensor]:
    """Holds out links whose ends both stay in training, and are joined by no other link."""
    links = links[torch.randperm(len(links), generator=torch.Generator().manual_seed(0))]
    ends = links[:, [0, 2]].sort().values
    degrees = ends.flatten().bincount().tolist()
    pair_numbers = ends[:, 0] * len(degrees) + ends[:, 1]
    _, pairs, counts = torch.unique(pair_numbers, return_inverse=True, return_counts=True)
    chosen: list[int] = []
    for index in (counts[pairs] == 1).nonzero().flatten().tolist():
        a, b = ends[index].tolist()
        if degrees[a] > 1 and degrees[b] > 1:
            degrees[a] -= 1
            degrees[b] -= 1
            chosen.append(index)
            if len(chosen) == held_out:
                break
    kept = torch.ones(len(links), dtype=torch.bool)
    kept[chosen] = False
    return links[kept], links[chosen]


class TransE(nn.Module):
    def __init__(self, synsets: int, seed: int) -> None:
        super().__init__()
        start = gradkv.Normal(0.1, seed=seed)
        self.synsets = gradkv.torch.Embedding(synsets, WIDTH, initializer=start)
        self.moves = nn.Parameter(torch.zeros(len(RELATIONS), WIDTH))

    def guess(self, links: Tensor) -> tuple[Tensor, Tensor]:
        """Where each link's tail should be and then where its head should, and where they are."""
        heads, tails = self.synsets(links[:, [0, 2]]).unbind(1)
        moves = nn.functional.embedding(links[:, 1], self.moves)
        return torch.cat([heads + moves, tails - moves]), torch.cat([tails, heads])

    def forward(self, links: Tensor, rivals: Tensor) -> Tensor:
        """The summed loss of telling each end of each link from some random synsets."""
        guesses, truths = self.guess(links)
        right = score_pairs(guesses, truths)
        wrong = score_all(guesses, self.synsets(rivals)).logsumexp(1)
        return nn.functional.softplus(wrong - right).sum()


# A score is minus half the squared distance, less a term that depends on the guess alone.
def score_pairs(guesses: Tensor, rows: Tensor) -> Tensor:
    return (rows * (guesses - rows / 2)).sum(1)


def score_all(guesses: Tensor, rows: Tensor) -> Tensor:
    return torch.addmm(rows.square().sum(1) / -2, guesses, rows.T)


def true_answers(questions: Tensor, links: Tensor) -> Tensor:
    """Rows of a question's number, in `guess`'s order, and of a synset that answers it."""
    tails, heads = defaultdict(list), defaultdict(list)
    for head, relation, tail in links.tolist():
        tails[head, relation].append(tail)
        heads[tail, relation].append(head)
        if relation >= len(DIRECTED):
            tails[tail, relation].append(head)
            heads[head, relation].append(tail)
    asked = questions.tolist()
    answers = [tails[h, r] for h, r, _ in asked] + [heads[t, r] for _, r, t in asked]
    return torch.tensor([(i, synset) for i, each in enumerate(answers) for synset in each])


@torch.no_grad()
def filtered_ranks(model: TransE, held_out: Tensor, links: Tensor) -> Tensor:
    """The place of each held-out end among all synsets but the other true answers. Ties lose."""
    guesses, truths = model.guess(held_out)
    right = score_pairs(guesses, truths)[:, None]
    questions, answers = true_answers(held_out, links).unbind(1)
    ranks = torch.ones(len(guesses))
    # In blocks, so that the worker never holds the table.
    for block in torch.split(torch.arange(model.synsets.num_embeddings), BLOCK):
        ahead = ~(score_all(guesses, model.synsets(block)) < right)
        here = (block[0] <= answers) & (answers <= block[-1])
        ahead[questions[here], answers[here] - block[0]] = False
        ranks += ahead.sum(1, dtype=torch.int32)
    return ranks


def train(
    model: TransE, optimizer: gradkv.torch.DistributedOptimizer, links: Tensor, epochs: int
) -> None:
    """Every worker draws the same batches and takes its share, so their number changes nothing."""
    rank, workers = optimizer.store.rank, optimizer.store.num_workers
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs)
    for _ in trange(epochs, unit="epoch", disable=rank != 0):
        for batch in torch.split(links[torch.randperm(len(links))], GLOBAL_BATCH):
            rivals = torch.randint(model.synsets.num_embeddings, [RIVALS])
            optimizer.zero_grad()
            (model(batch[rank::workers], rivals) * workers / len(batch)).backward()
            optimizer.step()
        schedule.step()


def print_quality(ranks: Tensor, synsets: int) -> None:
    chance = torch.arange(1.0, synsets + 1)
    print(f"{'':8}{'hits@1':>10}{'hits@10':>10}{'MRR':>10}")
    for name, places in [("learnt", ranks), ("chance", chance)]:
        hits = [float((places <= k).float().mean()) for k in (1, 10)]
        print(f"{name:8}{hits[0]:10.3%}{hits[1]:10.3%}{float((1 / places).mean()):10.4f}")


def print_memory(store: gradkv.Store, peak_kib: int) -> None:
    for rank in range(store.num_workers):
        if rank == store.rank:
            weights = sum(usage["weights"] for usage in store.memory())
            state = sum(usage["optimizer_state"] for usage in store.memory())
            print(
                f"worker {rank} holds {weights / 2**20:.1f} MiB of weights and "
                f"{state / 2**20:.1f} MiB of state; its process peaked at {peak_kib >> 10} MiB",
                flush=True,
            )
        store.barrier()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="auto", help="the backend (default: %(default)s)")
    parser.add_argument(
        "--data", type=Path, default="/usr/share/wordnet", help="data.noun's folder"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="of speech")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of training; the split is fixed")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        synsets, links = read_links(arguments.data, arguments.parts)
    except FileNotFoundError as error:
        sys.exit(f"there is no {error.filename}. Install wordnet-base, or pass --data.")
    training, held_out = split(links, min(HELD_OUT, len(links) // 50))

    torch.manual_seed(arguments.seed)
    model = TransE(synsets, arguments.seed)
    rmsprop = torch.optim.RMSprop(model.parameters(), lr=LEARNING_RATE, alpha=0.9)
    optimizer = gradkv.torch.DistributedOptimizer(rmsprop, model, store=arguments.store)
    store = optimizer.store

    start = time.perf_counter()
    train(model, optimizer, training, arguments.epochs)
    seconds = time.perf_counter() - start
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    if store.rank == 0:  # Lookups are not collective.
        print(f"{synsets} synsets, {len(training)} links to train on, {len(held_out)} held out")
        print_quality(filtered_ranks(model, held_out, links), synsets)
        steps = len(torch.split(training, GLOBAL_BATCH))
        rows = arguments.epochs * (2 * len(training) + steps * RIVALS)
        print(f"trained for {seconds:.1f} s, at {rows / seconds:,.0f} rows a second")
    print_memory(store, peak_kib)


if __name__ == "__main__":
    main()
