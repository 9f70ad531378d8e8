"""Train a tiny graph network on two threads. It is seeded, and still no two runs are alike.

The backward of `features[sources]` adds into repeated rows from both threads at once.
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.nn import functional as F

NODES, NEIGHBOURS, FEATURES, WIDTH, CLASSES = 64, 512, 8, 16, 4


class NeighbourMean(nn.Module):
    def forward(self, features, sources):
        return features[sources].mean(1)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(FEATURES, WIDTH)
        self.gather = NeighbourMean()
        self.head = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, nodes, sources):
        features = self.encode(nodes).tanh()
        return self.head(torch.cat([features, self.gather(features, sources)], 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--fixed", action="store_true", help="use deterministic algorithms")
    args = parser.parse_args()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    if args.fixed:
        torch.use_deterministic_algorithms(True)

    nodes, labels = torch.randn(NODES, FEATURES), torch.randint(CLASSES, (NODES,))
    model = GraphNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(args.steps):
        sources = torch.randint(NODES, (NODES, NEIGHBOURS))
        loss = F.cross_entropy(model(nodes, sources), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print(f"loss {loss.item():.4f}  weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
