"""Installs a vLLM platform on which Triton's interpreter runs the GPU kernels, on CPU tensors.

vLLM finds the plug-in through the `dist-info` folder beside this file, once that is on `PYTHONPATH`. It loads
this module while it picks a platform, so this must not import vLLM.
"""

from pathlib import Path

_HERE = Path(__file__).parent
# A process with these in its environment gets the platform, and so do its children.
VARIABLES = {
    "PYTHONPATH": f"{_HERE.parents[2]}:{_HERE}",
    "TRITON_INTERPRET": "1",
    # vLLM keeps Triton without a driver only if it is told that no GPU is visible.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Tuning a kernel would time it on a GPU.
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def platform():
    return "tests.gpu.interpreter.interpreted_platform.InterpretedPlatform"
