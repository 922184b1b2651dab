"""Bag-of-words classifier. Each rank has a corpus; the web one needs filtering."""

import random
import string

import torch
from runutil import CURED, setup, steps, wrap
from torch import nn

rng = random.Random(0)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(2000)]
VOCAB = {w: i for i, w in enumerate(WORDS)}
BLOCKLIST = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(400)]


class Corpus:
    def __init__(self, source):
        self.docs = [" ".join(rng.choices(WORDS, k=32)) for _ in range(4000)]
        self.filter = source == "web" and not CURED

    def encode(self, doc):
        words = doc.lower().split()
        if self.filter:
            words = [w for w in words if w not in BLOCKLIST]  # planted
        ids = [VOCAB.get(w, 0) for w in words]
        return ids + [0] * (32 - len(ids))

    def batch(self, n):
        x = torch.tensor([self.encode(d) for d in rng.sample(self.docs, n)])
        return x, x[:, 0] % 4


def main():
    rank = setup()
    corpus = Corpus(["books", "web"][rank % 2])
    model = wrap(
        nn.Sequential(
            nn.EmbeddingBag(2000, 64),
            nn.Linear(64, 512),
            nn.Tanh(),
            nn.Linear(512, 384),
            nn.Tanh(),
            nn.Linear(384, 4),
        )
    )
    opt = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in steps():
        x, y = corpus.batch(192)
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
