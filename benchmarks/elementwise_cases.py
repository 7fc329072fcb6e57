"""The cases of run.py."""

from typing import NamedTuple


class Case(NamedTuple):
    method: str
    parameters: tuple
    dtype: str
    is_expensive: bool = False  # use fewer elements: baselines are slow or need much memory
    has_array_parameters: bool = False  # each parameter is an array of the output's size

    def __str__(self) -> str:
        arguments = ", ".join(f"{parameter:g}" for parameter in self.parameters)
        suffix = " arrays" if self.has_array_parameters else ""
        return f"{self.method}({arguments}) {self.dtype}{suffix}"


CASES = [
    Case("bits", (), "uint32"),
    Case("random", (), "float32"),
    Case("random", (), "float64"),
    Case("uniform", (-1, 3), "float32"),
    Case("standard_normal", (), "float32"),
    Case("standard_normal", (), "float64"),
    Case("standard_normal", (), "bfloat16"),
    Case("lognormal", (0.0, 1.0), "float32"),
    Case("lognormal", (0.0, 1.0), "float64"),
    Case("standard_exponential", (), "float32"),
    Case("standard_exponential", (), "float64"),
    Case("bernoulli", (0.3,), "bool"),
    Case("integers", (0, 1000), "int32"),
    Case("integers", (0, 1000), "int64"),
    Case("standard_gamma", (2.5,), "float32", is_expensive=True),
    Case("standard_gamma", (2.5,), "float64", is_expensive=True),
    Case("standard_gamma", (0.5,), "float64", is_expensive=True),
    Case("truncated_normal", (0.0, 1.0, -2.0, 2.0), "float32"),
    Case("poisson", (4.0,), "int32"),
    Case("poisson", (100.0,), "int32"),
    Case("poisson", (1e6,), "int32", is_expensive=True),
    Case("binomial", (100, 0.3), "int64", is_expensive=True),
    Case("beta", (2.0, 3.0), "float64", is_expensive=True),
    Case("standard_cauchy", (), "float64"),
    Case("poisson", (4.0,), "int32", is_expensive=True, has_array_parameters=True),
    Case("poisson", (100.0,), "int32", is_expensive=True, has_array_parameters=True),
    Case("binomial", (100, 0.3), "int64", is_expensive=True, has_array_parameters=True),
]
_DISCRETE_PARAMETERS = {
    "geometric": (0.1,),
    "hypergeometric": (500, 300, 200),
    "logseries": (0.9,),
    "negative_binomial": (5.0, 0.3),
    "zipf": (2.5,),
}
_CONTINUOUS_PARAMETERS = {
    "chisquare": (5.0,),
    "f": (5.0, 7.0),
    "gumbel": (0.0, 1.0),
    "laplace": (0.0, 1.0),
    "logistic": (0.0, 1.0),
    "noncentral_chisquare": (3.0, 2.0),
    "noncentral_f": (3.0, 5.0, 2.0),
    "pareto": (3.0,),
    "power": (3.0,),
    "rayleigh": (1.0,),
    "standard_t": (5.0,),
    "triangular": (0.0, 1.0, 4.0),
    "vonmises": (0.0, 4.0),
    "wald": (2.0, 3.0),
    "weibull": (2.0,),
}
_INVERSION_METHODS = [
    "geometric",
    "gumbel",
    "laplace",
    "logistic",
    "pareto",
    "power",
    "rayleigh",
    "triangular",
    "weibull",
]
CASES += [
    Case(
        method,
        parameters,
        dtype,
        is_expensive=method not in _INVERSION_METHODS,
        has_array_parameters=has_arrays,
    )
    for table, dtype in [(_DISCRETE_PARAMETERS, "int64"), (_CONTINUOUS_PARAMETERS, "float64")]
    for method, parameters in table.items()
    for has_arrays in (False, True)
]
CASES += [
    Case(*fields, is_expensive=True, has_array_parameters=True)
    for fields in [
        ("standard_gamma", (2.5,), "float32"),
        ("beta", (2.0, 3.0), "float64"),
        ("truncated_normal", (0.0, 1.0, -2.0, 2.0), "float32"),
    ]
]

# The draws that are compared with oneMKL and between engines: ten in both float types, four counts.
_COMMON_CONTINUOUS_CALLS = [
    ("uniform", (-1, 1)),
    ("normal", (0, 1)),
    ("exponential", (1,)),
    ("lognormal", (0, 1)),
    ("gumbel", (0, 1)),
    ("laplace", (0, 1)),
    ("weibull", (1.5,)),
    ("gamma", (3.3,)),
    ("gamma", (0.6,)),
    ("beta", (7, 1.4)),
]
COMMON_CASES = [
    *(Case(*call, dtype) for call in _COMMON_CONTINUOUS_CALLS for dtype in ("float32", "float64")),
    Case("integers", (0, 1000), "int32"),
    Case("geometric", (0.1,), "int32"),
    Case("poisson", (10,), "int32"),
    Case("binomial", (100, 0.3), "int32"),
]
