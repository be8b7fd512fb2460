"""Networks as a user's own module defines them."""

import torch
from torch import nn


def dense(*widths):
    layers = [nn.Linear(widths[0], widths[1]), nn.BatchNorm1d(widths[1]), nn.ReLU(), nn.Dropout(0.5)]
    network = nn.Sequential(*layers, nn.Linear(*widths[1:]))
    network(torch.randn(50, widths[0]) * 3 + 1)  # gives batch norm statistics of its own
    return network


class Recommender(nn.Module):
    def __init__(self, users, size):
        super().__init__()
        self.users, self.head = nn.Embedding(users, size), nn.Linear(size + 3, 2)

    def forward(self, user, context):
        scores = self.head(torch.cat([self.users(user), context], dim=1))
        return {"scores": scores, "best": scores.argmax(dim=1)}

    def predict(self, user, context):
        return self(user, context)["scores"].sum(dim=1)
