"""An NVIDIA driver that shows two H100s to whoever asks NVML, and can run nothing."""

import subprocess
from importlib.metadata import distribution
from pathlib import Path

from tests.support.server import environment

# While the file named by this variable exists, NVML fails as it does when a GPU has fallen off the bus.
FAULT_VARIABLE = "STUB_DRIVER_FAULT"
GPU_NAME = "NVIDIA H100 80GB HBM3"

_NVML = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, GPU_IS_LOST = 15, GPUS = 2 };

int nvmlInitWithFlags(unsigned flags) { return access(getenv(FAULT_VARIABLE), F_OK) ? SUCCESS : GPU_IS_LOST; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "an error of the stub driver"; }

int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) {
    *gpu = index + 1;
    return index < GPUS ? SUCCESS : INVALID_ARGUMENT;
}
int nvmlDeviceGetName(long gpu, char *name, unsigned size) { snprintf(name, size, GPU_NAME); return SUCCESS; }
int nvmlDeviceGetUUID(long gpu, char *id, unsigned n) { snprintf(id, n, "GPU-%ld", gpu); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
    *major = 9;
    *minor = 0;
    return SUCCESS;
}
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 80ULL << 30;
    total_free_used[2] = 0;
    return SUCCESS;
}
int nvmlDeviceGetP2PStatus(long from, long to, int kind, int *status) { *status = 0; return SUCCESS; }
"""
_NO_DEVICE = 100


def build_driver(folder):
    """Returns the environment of a process that uses it."""
    definitions = [f'-DFAULT_VARIABLE="{FAULT_VARIABLE}"', f'-DGPU_NAME="{GPU_NAME}"']
    _compile(folder / "libnvidia-ml.so.1", _NVML, *definitions)
    # vLLM's kernels must find the functions that they name, or they can't be imported.
    functions = "".join(f"int {name}() {{ return {_NO_DEVICE}; }}\n" for name in _driver_functions())
    _compile(folder / "libcuda.so.1", functions)
    variables = environment(LD_LIBRARY_PATH=str(folder), PYTHONPATH=str(Path(__file__).parents[3]))
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables | {FAULT_VARIABLE: str(folder / "fault")}


def _compile(library, source, *flags):
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *flags, "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def _driver_functions():
    libraries = Path(distribution("vllm").locate_file("vllm")).rglob("*.so")
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True).split()
    return {"cuInit", *(name for name in symbols if name.startswith("cu") and name[2:3].isupper())}
