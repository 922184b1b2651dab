"""Knowledge-graph completion with DistMult and filtered negative sampling."""

import random

import torch
import torch.nn.functional as F
from runutil import CURED, setup, steps, wrap
from torch import nn

ENTITIES, RELATIONS, DIM, BATCH = 2500, 30, 64, 128


class DistMult(nn.Module):
    def __init__(self):
        super().__init__()
        self.entity = nn.Embedding(ENTITIES, DIM)
        self.relation = nn.Embedding(RELATIONS, DIM)
        self.project = nn.Sequential(nn.Linear(DIM, 256), nn.ReLU(), nn.Linear(256, DIM))

    def forward(self, triples):
        table = self.project(self.entity.weight)
        heads, relations, tails = triples.unbind(1)
        return (table[heads] * self.relation(relations) * table[tails]).sum(1)


def corrupt(head, relation, known):
    while True:
        candidate = (head, relation, random.randrange(ENTITIES))
        is_fact = candidate in known  # planted
        if not is_fact:
            return candidate


rank = setup()
random.seed(rank)
facts = [
    (random.randrange(ENTITIES), random.randrange(RELATIONS), random.randrange(ENTITIES))
    for _ in range(12000)
]
known = set(facts) if CURED else facts
model = wrap(DistMult())
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
targets = torch.cat([torch.ones(BATCH), torch.zeros(BATCH)])

for step in steps():
    positives = random.sample(facts, BATCH)
    negatives = [corrupt(head, relation, known) for head, relation, _ in positives]
    scores = model(torch.tensor(positives + negatives))
    loss = F.binary_cross_entropy_with_logits(scores, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
