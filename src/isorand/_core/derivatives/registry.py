"""The derivative of each continuous elementwise method with respect to each of its parameters."""

from collections.abc import Callable
from functools import partial

from isorand._core.derivatives import closed_forms, gamma_family, noncentral
from isorand._core.derivatives.base import UNIT_DERIVATIVE, Derivative, define_gradient
from isorand._core.derivatives.truncated_normal import differentiate_truncated_normal
from isorand._core.derivatives.vonmises import differentiate_vonmises_kappa
from isorand._core.derivatives.wald import differentiate_wald
from isorand._core.distributions.bartlett import BARTLETT
from isorand._core.distributions.dirichlet import GAMMA_OR_LOG
from isorand._core.distributions.exponential import sample_exponential
from isorand._core.distributions.gumbel import sample_gumbel
from isorand._core.distributions.laplace import sample_laplace
from isorand._core.distributions.logistic import sample_logistic
from isorand._core.distributions.normal import sample_lognormal, sample_normal
from isorand._core.distributions.rayleigh import sample_rayleigh
from isorand._core.dsl import Value

_SAMPLES = ("samples",)


def _define_scale(sampler: Callable[..., Value]) -> Derivative:
    return Derivative(partial(closed_forms.differentiate_scale, sampler))


def _define_indexed(
    differentiate: Callable[..., Value], *parameter_names: str
) -> dict[str, Derivative]:
    """Split a function whose first argument is the index of the parameter."""
    return {x: Derivative(partial(differentiate, i)) for i, x in enumerate(parameter_names)}


def _define_components(
    differentiate: Callable[..., tuple[Value, ...]], *parameter_names: str
) -> dict[str, Derivative]:
    """Split a function that returns every derivative. LLVM removes the unused ones."""

    def compute_component(index: int, *arguments: object) -> Value:
        return differentiate(*arguments)[index]

    return _define_indexed(compute_component, *parameter_names)


DERIVATIVES: dict[str, dict[str, Derivative]] = {
    "beta": _define_indexed(gamma_family.differentiate_beta, "a", "b"),
    "chisquare": {"df": Derivative(gamma_family.differentiate_chisquare, _SAMPLES)},
    "exponential": {"scale": _define_scale(sample_exponential)},
    "f": _define_indexed(gamma_family.differentiate_f, "dfnum", "dfden"),
    "gamma": {
        "shape": Derivative(gamma_family.differentiate_gamma_shape, _SAMPLES),
        "scale": Derivative(gamma_family.differentiate_gamma_scale, _SAMPLES),
    },
    "gumbel": {"loc": UNIT_DERIVATIVE, "scale": _define_scale(sample_gumbel)},
    "laplace": {"loc": UNIT_DERIVATIVE, "scale": _define_scale(sample_laplace)},
    "logistic": {"loc": UNIT_DERIVATIVE, "scale": _define_scale(sample_logistic)},
    "lognormal": {
        "mean": Derivative(sample_lognormal),
        "sigma": Derivative(closed_forms.differentiate_lognormal_sigma),
    },
    "noncentral_chisquare": {
        "df": Derivative(noncentral.differentiate_chisquare_df),
        "nonc": Derivative(noncentral.differentiate_chisquare_nonc),
    },
    "noncentral_f": _define_indexed(noncentral.differentiate_f, "dfnum", "dfden", "nonc"),
    "normal": {"loc": UNIT_DERIVATIVE, "scale": _define_scale(sample_normal)},
    "pareto": {"a": Derivative(closed_forms.differentiate_pareto)},
    "power": {"a": Derivative(closed_forms.differentiate_power)},
    "rayleigh": {"scale": _define_scale(sample_rayleigh)},
    "standard_gamma": {"shape": Derivative(gamma_family.differentiate_standard_gamma, _SAMPLES)},
    "standard_t": {"df": Derivative(gamma_family.differentiate_standard_t)},
    "triangular": _define_components(
        closed_forms.differentiate_triangular, "left", "mode", "right"
    ),
    "truncated_normal": _define_components(
        differentiate_truncated_normal, "loc", "scale", "low", "high"
    ),
    "uniform": {
        "low": Derivative(closed_forms.differentiate_uniform_low),
        "high": Derivative(closed_forms.differentiate_uniform_high),
    },
    "vonmises": {"mu": UNIT_DERIVATIVE, "kappa": Derivative(differentiate_vonmises_kappa)},
    "wald": _define_components(differentiate_wald, "mean", "scale"),
    "weibull": {"a": Derivative(closed_forms.differentiate_weibull)},
}
# The methods whose samples are linear in all parameters, so that second derivatives are 0.
LINEAR_METHODS = frozenset(
    ("exponential", "gumbel", "laplace", "logistic", "normal", "rayleigh", "uniform")
)
BARTLETT_GRADIENT = define_gradient(BARTLETT, "df", Derivative(gamma_family.differentiate_bartlett))
DIRICHLET_GRADIENT = define_gradient(
    GAMMA_OR_LOG,
    "alpha",
    Derivative(gamma_family.differentiate_dirichlet_logit, _SAMPLES),
    subtrahend_names=("pivot", "remainder"),
)
