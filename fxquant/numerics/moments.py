"""A layer's output error as a quadratic form in its weights.

Weights are stacks [groups, out, in] and inputs [groups, tokens, in]. A plain layer has one group; a grouped
convolution or a set of experts has several, which are solved side by side.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.numerics.fisher import OutputFisher
from fxquant.numerics.pieces import precise_sum
from fxquant.numerics.products import add_product, add_symmetric_product, matmul


@dataclass
class Moments:
    """Sums over tokens of the inputs x that a layer really gets, and of e, by how much the float weights
    then miss their target. For a change D to the weights the error is the sum of |D x - e|^2.
    """

    hessian: Tensor  # x^T x, [groups, in, in]
    input_sum: Tensor  # [groups, 1, in]
    mass: Tensor  # the sum of the tokens' weights, [groups, 1, 1]
    tokens: Tensor  # [groups]
    cross: Tensor  # e^T x, [groups, out, in]
    miss_sum: Tensor  # [groups, out, 1]

    @staticmethod
    def zeros(weight: Tensor) -> Moments:
        groups, outputs, inputs = weight.shape
        shapes = [(inputs, inputs), (1, inputs), (1, 1), (), (outputs, inputs), (outputs, 1)]
        return Moments(*(weight.new_zeros(groups, *shape) for shape in shapes))

    def add(
        self,
        x: Tensor,
        miss: Tensor | None = None,
        importance: Tensor | None = None,
        group: slice = slice(None),
    ) -> None:
        """`x` and `miss`, [groups, tokens, out], are of one `operand_dtype`. `importance` is [groups, tokens, 1].

        A token of no importance is padding.
        """
        weights = x.new_ones(*x.shape[:2], 1, dtype=torch.float32) if importance is None else importance
        self.tokens[group] += weights.count_nonzero(dim=(1, 2))
        if x.dtype is not torch.float32:
            self._add_halves(x, miss, weights, group)
            return
        weighted = x if importance is None else x * importance
        add_symmetric_product(self.hessian[group], weighted, x)
        self.input_sum[group] += weighted.sum(dim=1, keepdim=True)
        self.mass[group] += weights.sum(dim=1, keepdim=True)
        if miss is not None:
            add_product(self.cross[group], miss, weighted)
            self.miss_sum[group] += (miss if importance is None else miss * importance).sum(dim=1)[..., None]

    def _add_halves(self, x: Tensor, miss: Tensor | None, importance: Tensor, group: slice) -> None:
        """Both sides take the root of the importance. So these are the true moments of tokens of which a few were
        rounded once more, to the model's own precision, and the Hessian stays positive when it is centred.
        """
        root = importance.sqrt().to(x.dtype)
        x = x * root
        add_product(self.hessian[group], x, x)
        add_product(self.input_sum[group].view(len(x), -1, 1), x, root)
        self.mass[group] += root.float().square().sum(dim=1, keepdim=True)
        if miss is not None:
            miss = miss.nan_to_num(torch.nan).mul_(root)  # a difference can overflow float16
            add_product(self.cross[group], miss, x)
            add_product(self.miss_sum[group], miss, root)

    def rows(self, rows: slice) -> Moments:
        return Moments(
            self.hessian, self.input_sum, self.mass, self.tokens, self.cross[:, rows], self.miss_sum[:, rows]
        )

    @property
    def input_mean(self) -> Tensor:
        return self.input_sum / self.mass.clamp(min=1e-30)

    def centred(self) -> Moments:
        """The error that remains when a bias takes up the mean."""
        hessian = self.hessian - self.input_sum.mT * self.input_mean
        hessian.diagonal(dim1=1, dim2=2).clamp_(min=0)
        cross = self.cross - self.miss_sum * self.input_mean
        return Moments(hessian, self.input_sum * 0, self.mass, self.tokens, cross, self.miss_sum * 0)

    def best_bias_change(self, change: Tensor) -> Tensor:
        """[groups, out, 1]"""
        return self.miss_sum / self.mass.clamp(min=1e-30) - change @ self.input_mean.mT

    def error(
        self, change: Tensor, bias_change: Tensor | None = None, fisher: OutputFisher | None = None
    ) -> float:
        """The summed squared error, less that of the unchanged weights. `fisher` weighs the outputs of one group."""

        def weighed(stack: Tensor) -> Tensor:
            return stack if fisher is None else fisher.times(stack[0])[None]

        error = precise_sum((matmul(change, self.hessian) - 2 * self.cross) * weighed(change))
        if bias_change is not None:
            gradient = 2 * (change @ self.input_sum.mT - self.miss_sum) + self.mass * bias_change
            error += precise_sum(gradient * weighed(bias_change))
        return float(error)
