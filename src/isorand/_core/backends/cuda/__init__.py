"""The CUDA backend: PTX generation, kernel launches and the driver API."""
