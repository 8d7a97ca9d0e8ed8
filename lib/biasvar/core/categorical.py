"""The terms for categorical distributions: one general form, and faster forms with accuracy checks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from biasvar.core.families import MANY_CLASSES, Family, copy_members, flush_underflow

# Reference logit gaps are clamped here, so that the ratio of any member to the reference is finite.
MIN_GAP_FLOAT64, MIN_GAP_FLOAT32 = -650.0, -70.0
# Replaces -inf in a logarithm that is multiplied by a probability of 0, to avoid NaN.
MIN_LOGARITHM = -1300.0
# Above this ratio of mutual information to entropy, the direct forms keep about ten digits in float64.
# Later draws can lower the ratio, but a thousand times as many draws cost at most three digits.
MIN_INFORMATION_RATIO = 1e-5
# The float32 form has an absolute error of about 6e-8 times its error scale, so 1e-5 relative at this ratio.
MIN_FLOAT32_RATIO = 5e-3
# The direct float32 form is used up to this draw count, where its absolute error is below 5e-7 (1 + entropy).
MAX_DIRECT_FLOAT32_DRAWS, MIN_DIRECT_FLOAT32_RATIO = 32, 1e-2
# The squares in a smaller Euclidean norm may have underflowed.
MIN_FLOAT32_NORM = 1e-17
LOG2_E, LOG_2 = math.log2(math.e), math.log(2)


class Softmax:
    """The softmax over axis -2, with an accurate logarithm for a probability close to 1."""

    def __init__(self, logits: Tensor) -> None:
        self.maximum = _get_maximum(logits)
        gaps = logits - self.maximum
        masses = gaps.exp()
        total = masses.sum(-2, keepdim=True)
        self.log_total = _compute_log_total(masses, total)
        self.logs, self.probabilities = gaps.sub_(self.log_total), masses / total


class Categorical(Family):
    """Members are logits. With q the reference and d a member's logits minus the reference's,

    the member is f = q exp(d - L), where L = log1p(sum(q expm1(d))), and then
    variance = mean L(d) - L(mean d) and mutual information = mean D(f || q) - D(mean f || q).
    No result depends on q, so it carries no gradient.

    In this class and its subclasses the first statistic is the gap to the largest logit, up to a constant.
    """

    def __init__(self, reference: Tensor) -> None:
        self.logits = _compute_gaps(reference).clamp_min_(MIN_GAP_FLOAT64)
        softmax = Softmax(self.logits)
        self.log_total, self.q = softmax.log_total, softmax.probabilities

    def compute_statistics(self, members: Tensor) -> Iterator[Tensor]:
        step = _compute_gaps(members).sub_(self.logits)
        yield step
        gain = step.expm1() * self.q
        growth = gain.sum(-2, keepdim=True)
        yield growth.log1p().squeeze(-2)
        scale = (growth + 1.0).reciprocal_()
        yield gain.mul_(scale)
        yield gain.addcmul_(self.q, scale).mul_(step.clamp_min_(MIN_LOGARITHM)).sum(-2)

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        step, log_partition, gain, expected_step = means
        centroid = Softmax(self.logits + step)
        growth = ((step - centroid.maximum).expm1() * self.q).sum(-2, keepdim=True)

        excess = gain / self.q - gain.sum(-2, keepdim=True)
        log_ratio = torch.threshold(excess, -1.0, 0.0).log1p()
        mixture = flush_underflow(self.q * (excess + 1.0))
        mixture_divergence = (mixture * log_ratio - self.q * excess).sum(-2)
        return {
            "variance": _compute_variance(log_partition, centroid.maximum + growth.log1p()),
            "centroid": centroid.logs,
            "geometric_mixture": centroid.probabilities,
            "arithmetic_mixture": mixture,
            "entropy": flush_underflow(-(mixture * (self.logits - self.log_total + log_ratio)).sum(-2)),
            "mutual_information": flush_underflow(expected_step - log_partition - mixture_divergence),
        }

    def compute_divergence(self, target: Tensor, centroid: Tensor) -> Tensor:
        # Beyond this log-ratio the target's part of a summand vanishes, and the ratio would overflow.
        in_range = target.isfinite() & (centroid - target < -MIN_GAP_FLOAT64)
        log_ratio = (centroid - target).masked_fill(~in_range, 0.0)
        # Adding both distributions' total mass makes every summand non-negative.
        summands = torch.where(in_range, target.exp() * (log_ratio.expm1() - log_ratio), centroid.exp())
        return _replace_nan_with_inf(summands.sum(-2))

    def compute_nll(self, outcome: Tensor, centroid: Tensor) -> Tensor:
        classes = outcome.expand(*centroid.shape[:-2], 1, -1)
        return _replace_nan_with_inf(-centroid.gather(-2, classes).squeeze(-2).double())

    def is_accurate(self, terms: dict[str, Tensor]) -> Tensor:
        """Return a mask of the positions at which `terms` have a negligible rounding error."""
        return torch.ones_like(terms["variance"], dtype=torch.bool)


class DirectCategorical(Categorical):
    """The direct log-sum-exp forms in float64, for members of equal weight, at half the cost.

    The reference only selects the class to exclude from a sum that is close to 1, so confident members lose
    no precision. The variance and the mutual information have an absolute error of 1e-16 times the entropy.
    """

    def __init__(self, reference: Tensor) -> None:
        is_maximum = _compute_gaps(reference).sign_().add_(1.0)
        self.one_hot = is_maximum.div_(is_maximum.sum(-2, keepdim=True))

    def compute_statistics(self, members: Tensor) -> Iterator[Tensor]:
        gaps = _compute_gaps(members)
        yield gaps
        # Without MKL, torch's exp2 can be three times as fast as its exp.
        bits = gaps.mul_(LOG2_E).clamp_min_(MIN_LOGARITHM)
        masses = bits.exp2()
        weighted_bits = bits.mul_(masses).sum(-2, keepdim=True)
        gain = (masses.clone() if masses.requires_grad else masses).sub_(self.one_hot)
        growth = gain.sum(-2, keepdim=True)
        yield growth.log1p().squeeze(-2)
        scale = (growth + 1.0).reciprocal_()
        yield gain.mul_(scale)
        yield weighted_bits.mul_(scale).squeeze(-2)

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        gaps, log_partition, gain, expected_bits = means
        centroid = Softmax(gaps)
        mixture = torch.addcmul(gain, self.one_hot, 1.0 - gain.sum(-2, keepdim=True))
        logs = mixture.clamp_min(torch.finfo(mixture.dtype).tiny).log()
        # Adding sum(p) - 1 cancels the rounding error of a p close to 1.
        entropy = (mixture - self.one_hot).addcmul_(mixture, logs, value=-1.0).sum(-2)
        information = torch.add(entropy - log_partition, expected_bits, alpha=LOG_2)
        return {
            "variance": _compute_variance(log_partition, centroid.maximum + centroid.log_total),
            "centroid": centroid.logs,
            "geometric_mixture": centroid.probabilities,
            "arithmetic_mixture": mixture,
            "entropy": flush_underflow(entropy),
            "mutual_information": flush_underflow(information),
        }

    def is_accurate(self, terms: dict[str, Tensor]) -> Tensor:
        return terms["mutual_information"] >= terms["entropy"] * MIN_INFORMATION_RATIO


class Float32Categorical(Categorical):
    """The forms of `Categorical` in float32, for members of equal weight and without gradients.

    Rounding errors are independent between classes, so they grow as the Euclidean norm of q.
    """

    dtype = torch.float32

    def __init__(self, reference: Tensor) -> None:
        self.logits = _compute_gaps(reference, self.dtype).clamp_min_(MIN_GAP_FLOAT32)
        self.masses = self.logits.exp()
        self.total = self.masses.sum(-2, keepdim=True)

    def compute_statistics(self, members: Tensor) -> Iterator[Tensor]:
        gaps = _compute_gaps(members, self.dtype)
        masses, step = gaps.exp(), gaps.sub_(self.logits)
        yield step
        total = masses.sum(-2, keepdim=True)
        expected_step = step.mul_(masses).nansum(-2, keepdim=True).div_(total)
        log_partition = self._compute_log_partition(masses, total, step).squeeze(-2)
        yield log_partition
        yield log_partition.abs()
        yield masses.mul_(total.reciprocal_())
        yield expected_step.squeeze(-2).double()

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        step, log_partition, log_partition_size, mixture, expected_step = means
        logits = step.add_(self.logits)
        wide_logits = logits if logits.amin() > MIN_GAP_FLOAT32 else logits.double()
        centroid = Softmax(wide_logits)
        # Subtracting the maximum itself would round every class in the same direction.
        shift = centroid.maximum.ceil()
        masses = wide_logits.sub_(shift).exp_()
        at_centroid = self._compute_log_partition(masses, masses.sum(-2, keepdim=True), masses)

        q = self.masses / self.total
        _correct_dominant_class(mixture, q, buffer=logits)
        # p log r - q (r - 1) is stationary at r = p / q, so rounding r has only a second-order effect.
        ratio = torch.div(mixture, q, out=logits).clamp_min_(torch.finfo(logits.dtype).tiny)
        mixture_divergence = ratio.log().mul_(mixture).addcmul_(ratio.sub_(1.0), q, value=-1.0).sum(-2)
        reference_divergence = expected_step - log_partition
        cross_entropy = _compute_log_total(self.masses, self.total).squeeze(-2).double()
        cross_entropy = cross_entropy - torch.mul(mixture, self.logits, out=logits).sum(-2)
        return {
            "variance": _compute_variance(log_partition, shift + at_centroid),
            "centroid": centroid.logs,
            "geometric_mixture": centroid.probabilities,
            "arithmetic_mixture": mixture,
            "entropy": flush_underflow(cross_entropy - mixture_divergence),
            "mutual_information": flush_underflow(reference_divergence - mixture_divergence),
            # The log-partition cancels in both terms, and a distant reference in the mutual information.
            "cancellation": 0.5 * log_partition_size + 10 * reference_divergence,
        }

    def is_accurate(self, terms: dict[str, Tensor]) -> Tensor:
        return (self.compute_margin(terms) > 1) & (self.logits.amin(-2) > MIN_GAP_FLOAT32)

    def compute_margin(self, terms: dict[str, Tensor]) -> Tensor:
        """The factor by which the variance and the mutual information can fall and remain accurate."""
        q = self.masses / self.total
        errors = q.addcmul_(q + self.logits, q, value=-1.0)
        norm = errors.square_().sum(-2).sqrt_().add_(MIN_FLOAT32_NORM)
        smallest = torch.minimum(terms["variance"], terms["mutual_information"])
        return smallest / (MIN_FLOAT32_RATIO * (norm + terms["cancellation"]))

    def _compute_log_partition(self, masses: Tensor, total: Tensor, buffer: Tensor) -> Tensor:
        """log(`total` / the reference's total) in float64. It overwrites `buffer`."""
        growth = torch.sub(masses, self.masses, out=buffer).sum(-2, keepdim=True)
        # Dividing by the smaller total keeps the argument of log1p away from -1.
        return growth.abs().div_(total.minimum(self.total)).log1p_().copysign_(growth).double()


class PromotedCategorical(Float32Categorical):
    """The same statistics in float64, so that it can continue the sums of `Float32Categorical`."""

    dtype = torch.float64


class DirectFloat32Categorical(Categorical):
    """The direct forms in float32, without a reference, for a few members that clearly differ."""

    dtype = torch.float32

    def __init__(self, reference: Tensor) -> None:
        pass

    def compute_statistics(self, members: Tensor) -> Iterator[Tensor]:
        gaps = _compute_gaps(members, self.dtype)
        yield gaps
        masses = gaps.exp()
        total = masses.sum(-2, keepdim=True)
        yield total.double().log_().squeeze(-2)
        yield masses.div_(total)
        yield gaps.mul_(masses).sum(-2).double()

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        gaps, log_partition, mixture, expected_gap = means
        centroid = Softmax(gaps)
        entropy = -mixture.log().mul_(mixture).sum(-2).double()
        return {
            "variance": _compute_variance(log_partition, centroid.maximum.double() + centroid.log_total),
            "centroid": centroid.logs,
            "geometric_mixture": centroid.probabilities,
            "arithmetic_mixture": mixture,
            "entropy": entropy,
            "mutual_information": entropy - log_partition + expected_gap,
            "min_gap": gaps.amin(-2),
        }

    def is_accurate(self, terms: dict[str, Tensor]) -> Tensor:
        smallest = torch.minimum(terms["variance"], terms["mutual_information"])
        is_large = smallest > MIN_DIRECT_FLOAT32_RATIO * (1.0 + terms["entropy"])
        return is_large & (terms["min_gap"] > MIN_GAP_FLOAT32)


def _get_maximum(values: Tensor) -> Tensor:
    return values.detach().amax(-2, keepdim=True)


def _compute_gaps(logits: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return `logits` minus their maximum, as a new tensor."""
    if logits.dtype == dtype and logits.shape[-2] >= MANY_CLASSES:
        return logits - _get_maximum(logits)
    copied = copy_members(logits, dtype)
    return copied.sub_(_get_maximum(copied))


def _compute_log_total(masses: Tensor, total: Tensor) -> Tensor:
    """The largest mass is 1. Unless it is tied, `frac` excludes it without cancellation."""
    return torch.where(total < 2.0, masses.frac().sum(-2, keepdim=True), total - 1.0).log1p_()


def _correct_dominant_class(mixture: Tensor, q: Tensor, buffer: Tensor) -> None:
    """Recompute a probability above 1/2 from the others, since summing values near 1 rounds it too much."""
    q_max, index = q.max(-2, keepdim=True)
    index = index.expand(*mixture.shape[:-2], -1, -1)
    corrected = q_max + torch.sub(q, mixture, out=buffer).scatter_(-2, index, 0.0).sum(-2, keepdim=True)
    is_dominant = torch.minimum(q_max, corrected) > 0.5
    mixture.scatter_(-2, index, corrected.where(is_dominant, mixture.gather(-2, index)).to(mixture.dtype))


def _compute_variance(log_partition: Tensor, at_centroid: Tensor) -> Tensor:
    if math.isnan(log_partition.sum().item()):
        raise ValueError(
            "logits must be finite or -inf, with at least one finite class; got NaN, +inf or only -inf"
        )
    return _replace_nan_with_inf(log_partition - at_centroid.squeeze(-2))


def _replace_nan_with_inf(term: Tensor) -> Tensor:
    """If each class has probability 0 under some member, the geometric mixture is NaN and the loss inf."""
    return flush_underflow(term).nan_to_num(math.inf, math.inf)
