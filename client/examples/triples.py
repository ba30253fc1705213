"""Reads the graph that wordnet.py learns, from a folder of triples or from WordNet's database.

A link is a row of three numbers: its head, its relation and its tail.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

SPLITS = ["train", "valid", "test"]
HELD_OUT = 3000

PARTS = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}

# WordNet lists most links from both ends, so a held-out one could be read off its inverse. These
# pointers are one of each pair (hypernym and not hyponym), and those that are their own inverse.
DIRECTED = ["@", "@i", "#m", "#s", "#p", ";c", ";r", ";u", "*", ">", "<", "\\"]
SYMMETRIC = ["!", "&", "+", "=", "$", "^"]
RELATIONS = {pointer: number for number, pointer in enumerate(DIRECTED + SYMMETRIC)}


class DataError(Exception):
    """A fault in the user's files, which the message locates."""


@dataclass(frozen=True)
class Graph:
    entities: int
    relations: int
    training: Tensor
    held_out: dict[str, Tensor]  # By the name of the split.
    known: Tensor  # Every true link, so that ranking can leave out the other answers.


def read_graph(folder: Path, parts: Sequence[str] | None = None) -> Graph:
    """Reads whichever kind of data is in `folder`. `parts` of speech select from a database."""
    if any((folder / f"{name}.txt").exists() for name in SPLITS):
        if parts:
            raise DataError(f"--parts selects from WordNet's database, but {folder} holds triples.")
        return read_triples(folder)
    if any((folder / f"data.{part}").exists() for part in PARTS):
        return read_wordnet(folder, parts or list(PARTS))
    raise DataError(
        f"there is no train.txt or data.noun in {folder}. "
        "Pass a folder of triples as --data, or install wordnet-base."
    )


def read_triples(folder: Path) -> Graph:
    """Numbers the names of all splits, so a link is ranked even if training lacks its ends."""
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    splits = {}
    for name in SPLITS:
        path = folder / f"{name}.txt"
        links = [
            (
                entities.setdefault(head, len(entities)),
                relations.setdefault(relation, len(relations)),
                entities.setdefault(tail, len(entities)),
            )
            for head, relation, tail in read_names(path)
        ]
        if not links:
            raise DataError(f"{path} has no triples.")
        splits[name] = torch.tensor(links)
    known = torch.cat(list(splits.values()))
    training = splits.pop("train")
    return Graph(len(entities), len(relations), training, splits, known)


def read_names(path: Path) -> Iterator[list[str]]:
    """The head, relation and tail on each line that is not blank."""
    # Lines are decoded one by one, so that a bad byte has a line number too.
    for number, raw in enumerate(path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        try:
            line = raw.decode().strip()
        except UnicodeDecodeError:
            raise DataError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from None
        if not line:
            continue
        names = [name.strip() for name in line.split("\t")]
        if len(names) != 3 or not all(names):
            raise DataError(
                f"{path}, line {number}: expected a head, a relation and a tail "
                f"with tabs between them, but found {line[:100]!r}."
            )
        yield names


def read_wordnet(folder: Path, parts: Sequence[str]) -> Graph:
    synsets, links = read_links(folder, parts)
    training, test = split(links, min(HELD_OUT, len(links) // 50))
    mirrored = links[links[:, 1] >= len(DIRECTED)].flip(1)
    return Graph(synsets, len(RELATIONS), training, {"test": test}, torch.cat([links, mirrored]))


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
