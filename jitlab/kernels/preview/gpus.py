"""The GPUs that can be previewed, as far as the code generators look at them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """The fields are those of `torch.cuda.get_device_properties`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block_optin: int
    shared_memory_per_block: int = 48 << 10
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    gcnArchName: str = ""

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


GPUS = {
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", 8, 0, 108, 80 << 30, 40 << 20, 164 << 10, 163 << 10),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", 9, 0, 132, 80 << 30, 50 << 20, 228 << 10, 227 << 10),
}
