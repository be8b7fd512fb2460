"""scikit-learn's private losses. They are imported late, so that a release that moves them stops only a fast path."""

from typing import Any


def log_loss(classes: int) -> Any:
    """Its ``loss_gradient(y_true, raw_prediction, sample_weight)`` gives both for each row."""
    from sklearn._loss import HalfBinomialLoss, HalfMultinomialLoss

    return HalfBinomialLoss() if classes == 2 else HalfMultinomialLoss(n_classes=classes)
