"""Learns an embedding of each entity of a graph with AdaGrad, and predicts held-out links.

torchrun --standalone --nproc-per-node 3 client/examples/wordnet.py [--data FOLDER]

The default data is WordNet 3.0, by Princeton University (https://wordnet.princeton.edu), from
Debian's wordnet-base. FOLDER may instead hold train.txt, valid.txt and test.txt, as WN18RR does,
with a head, a relation and a tail on each line and tabs between them.

The model is ComplEx (Trouillon et al., 2016), with the reciprocal relations and the N3 penalty of
Lacroix et al. (2018).
"""

import argparse
import math
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange
from triples import PARTS, DataError, Graph, read_graph

import gradkv.torch

# Chosen on WN18RR's valid.txt.
WIDTH = 256  # The real parts of a row's complex numbers, and then the imaginary parts.
GLOBAL_BATCH = 1024
RIVALS = 1024
LEARNING_RATE = 0.3
PENALTY = 0.08
EPOCHS = 15

BLOCK = 1024


class ComplEx(nn.Module):
    """A link's score is the dot product of its tail with a guess: its head times its relation."""

    def __init__(self, entities: int, relations: int, seed: int) -> None:
        super().__init__()
        start = gradkv.Normal(0.01, seed=seed)
        self.entities = gradkv.torch.Embedding(entities, WIDTH, initializer=start)
        self.relations = nn.Parameter(0.3 * torch.randn(2 * relations, WIDTH))

    def both_ways(self, links: Tensor) -> Tensor:
        """The links and then their reverses, which have relations of their own."""
        reverses = links.flip(1)
        reverses[:, 1] += len(self.relations) // 2
        return torch.cat([links, reverses])

    def forward(self, links: Tensor, rivals: Tensor) -> Tensor:
        """The summed loss of telling each end of each link from some random entities."""
        links = self.both_ways(links)
        rows = self.entities(torch.cat([links[:, 0], rivals]))
        heads, rival_rows = rows.split([len(links), len(rivals)])
        tails = heads.roll(len(links) // 2, 0)  # A link's tail is the head of its reverse.
        relations = nn.functional.embedding(links[:, 1], self.relations)
        guesses = multiply(heads, relations)
        right = (guesses * tails).sum(1)
        # The rivals stand for all entities in the softmax, so each counts for many.
        weight = self.entities.num_embeddings / len(rivals)
        wrong = (guesses @ rival_rows.T).logsumexp(1) + math.log(weight)
        # The head is often the best-scoring wrong answer, and a random draw would seldom find it.
        wrong = wrong.logaddexp((guesses * heads).sum(1))
        penalty = 2 * cubed_moduli(heads) + cubed_moduli(relations)  # Each head is also a tail.
        return nn.functional.softplus(wrong - right).sum() + PENALTY * penalty


def multiply(left: Tensor, right: Tensor) -> Tensor:
    (a, b), (c, d) = left.chunk(2, 1), right.chunk(2, 1)
    return torch.cat([a * c - b * d, a * d + b * c], 1)


def cubed_moduli(rows: Tensor) -> Tensor:
    real, imaginary = rows.square().chunk(2, 1)
    return (real + imaginary).pow(1.5).sum()


def true_answers(questions: Tensor, links: Tensor) -> Tensor:
    """Rows of a question's number, and of a tail that its head and relation have in `links`."""
    tails = defaultdict(list)
    for head, relation, tail in links.tolist():
        tails[head, relation].append(tail)
    asked = enumerate(questions.tolist())
    return torch.tensor([(i, tail) for i, (h, r, _) in asked for tail in tails[h, r]])


@torch.no_grad()
def filtered_ranks(model: ComplEx, held_out: Tensor, known: Tensor) -> Tensor:
    """The place of each held-out end among all entities but the other true answers. Ties lose."""
    links = model.both_ways(held_out)
    guesses = multiply(model.entities(links[:, 0]), model.relations[links[:, 1]])
    right = (guesses * model.entities(links[:, 2])).sum(1, keepdim=True)
    questions, answers = true_answers(links, model.both_ways(known)).unbind(1)
    ranks = torch.ones(len(guesses))
    # In blocks, so that the worker never holds the table.
    for block in torch.split(torch.arange(model.entities.num_embeddings), BLOCK):
        ahead = ~(guesses @ model.entities(block).T < right)
        here = (block[0] <= answers) & (answers <= block[-1])
        ahead[questions[here], answers[here] - block[0]] = False
        ranks += ahead.sum(1, dtype=torch.int32)
    return ranks


def train(
    model: ComplEx, optimizer: gradkv.torch.DistributedOptimizer, links: Tensor, epochs: int
) -> None:
    """Every worker draws the same batches and takes its share, so their number changes nothing."""
    rank, workers = optimizer.store.rank, optimizer.store.num_workers
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs)
    for _ in trange(epochs, unit="epoch", disable=rank != 0):
        for batch in torch.split(links[torch.randperm(len(links))], GLOBAL_BATCH):
            rivals = torch.randint(model.entities.num_embeddings, [RIVALS])
            optimizer.zero_grad()
            (model(batch[rank::workers], rivals) * workers / len(batch)).backward()
            optimizer.step()
        schedule.step()


def print_quality(model: ComplEx, graph: Graph) -> None:
    ranks = {
        name: filtered_ranks(model, links, graph.known) for name, links in graph.held_out.items()
    }
    ranks["chance"] = torch.arange(1.0, graph.entities + 1)
    print(f"{'':8}{'hits@1':>10}{'hits@10':>10}{'MRR':>10}")
    for name, places in ranks.items():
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
        "--data",
        type=Path,
        default="/usr/share/wordnet",
        metavar="FOLDER",
        help="of train.txt, valid.txt and test.txt, or of data.noun (default: %(default)s)",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="of speech (default: all)")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0, help="of training; the split is fixed")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        graph = read_graph(arguments.data, arguments.parts)
    except DataError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"cannot read {error.filename}: {error.strerror}.")

    torch.manual_seed(arguments.seed)
    model = ComplEx(graph.entities, graph.relations, arguments.seed)
    adagrad = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    optimizer = gradkv.torch.DistributedOptimizer(adagrad, model, store=arguments.store)
    store = optimizer.store

    start = time.perf_counter()
    train(model, optimizer, graph.training, arguments.epochs)
    seconds = time.perf_counter() - start
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    if store.rank == 0:  # Lookups are not collective.
        sizes = ", ".join(f"{len(links)} in {name}" for name, links in graph.held_out.items())
        print(f"{graph.entities} entities, {len(graph.training)} links to train on, {sizes}")
        print_quality(model, graph)
        steps = len(torch.split(graph.training, GLOBAL_BATCH))
        rows = arguments.epochs * (2 * len(graph.training) + steps * RIVALS)
        print(f"trained for {seconds:.1f} s, at {rows / seconds:,.0f} rows a second")
    print_memory(store, peak_kib)


if __name__ == "__main__":
    main()
