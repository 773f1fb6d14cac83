"""What a candidate meets in a process that has no GPU."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from burnish.codegen.interpreter import activity
from burnish.core.no_gpu import posing_as_gpu
from burnish.core.task import MissingToolError


def refuse_cuda_builds() -> None:
    """Such a build may succeed, and its kernels then fail silently, which would look like a wrong result."""
    from torch.utils import cpp_extension  # which warns on import if there is no GPU

    def guarded(build: Any) -> Any:
        def refuse_or_build(*args: Any, **kwargs: Any) -> Any:
            sources = args[2:3] or kwargs.get("cuda_sources") if build.__name__ == "load_inline" else None
            if sources or kwargs.get("with_cuda") or re.search(r"\.cu['\"]", repr((args, kwargs))):
                raise MissingToolError("it is CUDA C++, which needs a GPU")
            return build(*args, **kwargs)

        return refuse_or_build

    cpp_extension.load, cpp_extension.load_inline = guarded(cpp_extension.load), guarded(cpp_extension.load_inline)


def pretence() -> AbstractContextManager[None]:
    """A candidate with Triton kernels is told that it has a GPU, so that they are checked and not a fallback."""
    return posing_as_gpu() if activity.defined else nullcontext()
