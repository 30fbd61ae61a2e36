"""A vLLM platform with no device, which picks the Triton kernels wherever a GPU has a choice.

It leaves async scheduling, speculation and parallelism as they are asked for.
"""

from vllm.platforms.interface import Platform, PlatformEnum

from app.engine import token_cycles

# The interpreter is too slow for loops of the real length. Every process of a server imports this module.
token_cycles.LOOP_TOKENS = 40


class InterpretedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "tests.gpu.interpreter.interpreted_worker.InterpretedWorker"
        config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"

    @classmethod
    def get_device_communicator_cls(cls):
        return "tests.gpu.interpreter.experts.Communicator"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def import_kernels(cls):
        """The wheel's compiled kernels need a GPU driver."""

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "Triton's interpreter"

    @classmethod
    def current_device(cls):
        return "cpu"

    @classmethod
    def set_device(cls, device):
        """There is only the CPU."""

    @classmethod
    def manual_seed_all(cls, seed):
        """vLLM seeds the CPU's generator itself."""

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0
