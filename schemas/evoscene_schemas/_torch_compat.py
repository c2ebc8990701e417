"""All that this package knows of PyTorch's private parts. Check this file when PyTorch is upgraded."""

_COMPILER_MODULES = ("torch._dynamo", "torch._inductor")


def is_compiler_error(error: BaseException) -> bool:
    """Says whether `torch.compile` raised this error. Its errors have no public base class."""
    return type(error).__module__.startswith(_COMPILER_MODULES)


def compiler_error_cause(error: BaseException) -> BaseException:
    """Returns the error that the compiler wrapped, or the error itself if it wraps none."""
    return getattr(error, "inner_exception", error)
