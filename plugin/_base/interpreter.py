"""Whether Triton's interpreter can run. This imports no Triton, so it can be asked before the interpreter is on."""

import numpy as np
from packaging.version import Version


def check_interpreter(triton_version: str) -> None:
    if Version(triton_version).release < (3, 7) and Version(np.__version__).release >= (2, 4):
        raise RuntimeError(
            f"the interpreter of Triton {triton_version} does not work with NumPy {np.__version__}: "
            "install 'numpy<2.4', or a newer torch and Triton"
        )
