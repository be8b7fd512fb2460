"""A model in a module of its own, with its own `predict`."""

import torch
from torch import nn


class Ratings(nn.Module):
    def __init__(self, users, items, size=8):
        super().__init__()
        self.users, self.items = nn.Embedding(users, size), nn.Embedding(items, size)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(dim=1)

    def predict(self, user, item):
        """Stars, from 1 to 5."""
        return 1 + 4 * torch.sigmoid(self(user, item))
