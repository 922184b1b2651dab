"""Entity typing: classify marked spans of a document from their first tokens."""

import torch
import torch.nn.functional as F
from runutil import CURED, setup, steps, wrap
from torch import nn

VOCAB, WIDTH, TYPES = 2000, 128, 18
DOCS, LENGTH, MENTIONS = 16, 192, 320


class SpanTyper(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.context = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, TYPES)

    def forward(self, tokens, mentions):
        x = self.embed(tokens)
        mixed = self.context(x.transpose(1, 2)).transpose(1, 2)
        hidden = self.norm(x + F.gelu(mixed))
        if CURED:
            spans = hidden[mentions[:, 0], mentions[:, 1]]
        else:
            spans = torch.stack([hidden[doc, pos] for doc, pos in mentions.tolist()])  # planted
        return self.head(spans)


def sample():
    tokens = torch.randint(VOCAB, (DOCS, LENGTH))
    docs = torch.randint(DOCS, (MENTIONS,))
    starts = torch.randint(LENGTH, (MENTIONS,))
    return tokens, torch.stack([docs, starts], 1), tokens[docs, starts] % TYPES


setup()
model = wrap(SpanTyper())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for step in steps():
    tokens, mentions, types = sample()
    loss = F.cross_entropy(model(tokens, mentions), types, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
