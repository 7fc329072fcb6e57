"""A generator's fixed settings."""

from typing import NamedTuple

from isorand._core import arrays
from isorand._core.arrays.placement import get_library_name, resolve_device
from isorand._core.dtypes import DTYPES_BY_NAME, FLOAT_DTYPES, DType, resolve_dtype
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.platform import get_cpu_count
from isorand._core.validation import validate_choice, validate_integer
from isorand.typing import Device, DTypeLike


class Settings(NamedTuple):
    """Pickles store these fields by name."""

    xp: str
    device: int
    dtype: str
    threads: int | None
    engine: str = DEFAULT_ENGINE

    @classmethod
    def from_arguments(
        cls,
        xp: object,
        device: Device,
        dtype: DTypeLike,
        threads: object,
        engine: object = DEFAULT_ENGINE,
    ) -> "Settings":
        """Validate the arguments of `default_rng`."""
        namespace, float_dtype = arrays.get_namespace_name(xp), resolve_dtype(dtype)
        if float_dtype not in FLOAT_DTYPES:
            raise TypeError(f"a generator's dtype must be a float type; got {float_dtype}")
        thread_count = None if threads is None else validate_integer(threads, "threads", 1)
        engine = validate_choice(engine, "engine", tuple(ENGINES))
        ordinal = resolve_device(namespace, device)
        library_name = get_library_name(namespace, device)
        return cls(library_name, ordinal, float_dtype.name, thread_count, engine)

    @property
    def uses_jax(self) -> bool:
        return self.xp.startswith("jax")

    def get_float_dtype(self) -> DType:
        """Return the default float dtype of new arrays, which JAX may narrow."""
        return arrays.load_adapter(self.xp).canonicalize_dtype(DTYPES_BY_NAME[self.dtype])

    @property
    def thread_count(self) -> int:
        return self.threads or get_cpu_count()
