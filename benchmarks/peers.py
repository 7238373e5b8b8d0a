"""Other conformal libraries on the work that each can do.

Each function checks its library's answer against NumPy's, then returns something to time and the share of the
whole work that it does.
"""

import baselines
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal


def torchcp_threshold(scores):
    import torch
    from torchcp.utils.common import calculate_conformal_value

    scores = np.atleast_2d(scores)
    rows = torch.tensor(scores[:1000])

    def run():
        return [float(calculate_conformal_value(row, 0.1)) for row in rows]

    assert_array_equal(run(), baselines.threshold(scores[:1000]))
    return run, len(rows) / len(scores)


def torchcp_aps(probs):
    import torch
    from torchcp.classification.score import APS

    score, tensor = APS(score_type="identity", randomized=False), torch.tensor(probs)
    # Sorted, because the libraries order tied labels differently.
    assert_allclose(np.sort(score(tensor)), np.sort(baselines.aps(probs)), rtol=1e-5)
    return lambda: score(tensor), 1


def crepes_pvalues(cal, test):
    from crepes import ConformalClassifier

    rows = test[:1000]
    plain = ConformalClassifier().fit(cal).predict_p(rows, smoothing=False)
    assert_allclose(plain, baselines.randomized_pvalues(1, cal, rows))
    return lambda: ConformalClassifier().fit(cal).predict_p(rows), len(rows) / len(test)


def torchcp_sets(probs, labels, cal, test):
    import torch
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import LAC

    predictor = SplitPredictor(LAC(score_type="identity"), device="cpu")
    predictor.calculate_threshold(torch.from_numpy(probs[cal]), torch.from_numpy(labels[cal]), 0.1)
    return predictor.predict_with_logits(torch.from_numpy(probs[test])).numpy()


def mapie_sets(probs, labels, cal, test):
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Outputs(ClassifierMixin, BaseEstimator):
        """A model whose features are its probabilities."""

        def fit(self, x, y):
            self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
            return self

        def predict_proba(self, x):
            return x

        def predict(self, x):
            return x.argmax(axis=1)

    peer = SplitConformalClassifier(Outputs().fit(probs, labels), confidence_level=0.9)
    return peer.conformalize(probs[cal], labels[cal]).predict_set(probs[test])[1][..., 0]


def crepes_sets(probs, labels, cal, test):
    from crepes import ConformalClassifier

    peer = ConformalClassifier().fit(1 - probs[cal, labels[cal]])
    return peer.predict_set(1 - probs[test], confidence=0.9, smoothing=False)


SETS = {"TorchCP": torchcp_sets, "MAPIE": mapie_sets, "crepes": crepes_sets}


def study(peer, scores, labels, num_splits):
    if peer == "crepes" and scores.shape[1] > 10:
        return None  # it compares every test score with every calibration score: minutes for one split
    probs, labels = 1 - scores, labels.astype(int)
    splits = list(baselines.permuted_splits(len(labels), 2))

    def run():
        results = []
        for cal, test in splits:
            sets = SETS[peer](probs, labels, cal, test)
            results.append(
                [sets[np.arange(len(test)), labels[test]].mean(), np.count_nonzero(sets) / len(test)]
            )
        return results

    assert_allclose(run(), baselines.study(scores, labels, splits, [10], False)[:, 0], rtol=1e-3)
    return run, len(splits) / num_splits
