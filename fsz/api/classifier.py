"""A model and a support set as a classifier, with scikit-learn's conventions."""

from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fsz.api.predictor import Predictor


class Classifier(Predictor, ClassifierMixin, BaseEstimator):
    """Give a finished run as `checkpoint`, or a `method` with nothing to train and a `backbone`.

    An image is a path, a PIL image, an array `[H, W, C]` or a tensor `[C, H, W]`. With a model
    of precomputed features, `X` is an array `[N, D]`. `balanced_queries` promises that each call
    holds about as many images of each class, which some transductive methods need.
    """

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _require_fitted(self) -> None:
        check_is_fitted(self)
