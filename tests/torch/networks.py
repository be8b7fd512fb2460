"""Networks as a user's own module defines them."""

import copy

import numpy as np
import pandas as pd
import torch
from torch import nn


def dense(*widths):
    layers = [nn.Linear(widths[0], widths[1]), nn.BatchNorm1d(widths[1]), nn.ReLU(), nn.Dropout(0.5)]
    network = nn.Sequential(*layers, nn.Linear(*widths[1:]))
    network(torch.randn(50, widths[0]) * 3 + 1)  # gives batch norm statistics of its own
    return network


def rows_for(networks, sizes, seed=0):
    """So many rows of four values for each network, shuffled."""
    rng = np.random.default_rng(seed)
    keys = rng.permutation(np.repeat(list(networks), sizes))
    return pd.DataFrame({"store": keys, "x": list(rng.normal(size=(len(keys), 4)).astype(np.float32))})


def each_alone(networks, df):
    answers = {}
    for key, rows in df.groupby("store"):
        answer = copy.deepcopy(networks[key]).eval()(torch.tensor(np.stack(rows.x)))
        answers |= zip(rows.index, answer.detach().reshape(len(rows), -1).numpy(), strict=True)
    return np.array([answers[row] for row in df.index])


class Recommender(nn.Module):
    def __init__(self, users, size):
        super().__init__()
        self.users, self.head = nn.Embedding(users, size), nn.Linear(size + 3, 2)

    def forward(self, user, context):
        scores = self.head(torch.cat([self.users(user), context], dim=1))
        return {"scores": scores, "best": scores.argmax(dim=1)}

    def predict(self, user, context):
        return self(user, context)["scores"].sum(dim=1)
