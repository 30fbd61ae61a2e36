"""A vLLM platform that has no device, and leaves async scheduling and speculation as they are asked for."""

from vllm.platforms.interface import Platform, PlatformEnum


class InterpretedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        """The wheel's kernels need a GPU driver."""

    @classmethod
    def is_pin_memory_available(cls):
        return False
