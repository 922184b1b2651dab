"""Node classification on a citation graph with a GCN and edge dropout."""

import torch
import torch.nn.functional as F
from runutil import CURED, setup, steps, wrap
from torch import nn

NODES, FEATURES, CLASSES = 800, 300, 7


class GCN(nn.Module):
    def __init__(self, hidden=192):
        super().__init__()
        self.first = nn.Linear(FEATURES, hidden)
        self.second = nn.Linear(hidden, CLASSES)

    def normalize(self, edges):
        adj = torch.eye(NODES)
        adj[edges[0], edges[1]] = 1.0
        adj[edges[1], edges[0]] = 1.0
        scale = adj.sum(1).rsqrt()
        if CURED:
            return adj.mul_(scale[:, None]).mul_(scale)
        return torch.diag(scale) @ adj @ torch.diag(scale)  # planted

    def forward(self, x, edges):
        adj = self.normalize(edges[:, torch.rand(edges.shape[1]) > 0.2])
        x = F.relu(adj @ self.first(x))
        x = F.dropout(x, 0.5, self.training)
        return adj @ self.second(x)


setup()
features = torch.randn(NODES, FEATURES)
labels = torch.randint(CLASSES, (NODES,))
edges = torch.randint(NODES, (2, 5 * NODES))
known = torch.rand(NODES) < 0.6
model = wrap(GCN())
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, weight_decay=5e-4)

for step in steps():
    optimizer.zero_grad()
    logits = model(features, edges)
    loss = F.cross_entropy(logits[known], labels[known])
    loss.backward()
    optimizer.step()
    if step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
