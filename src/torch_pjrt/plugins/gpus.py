"""NVIDIA's GPUs as XLA must be told of them, to compile for one that is not there."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Gpu:
    #: As the driver has it, since XLA looks up its data on sorting by that.
    name: str
    generation: int
    multiprocessors: int
    lanes: int
    gigahertz: float
    #: The bytes that one multiprocessor has of shared memory, and the card of L2 cache.
    shared_memory: int
    cache: int
    memory: int
    bytes_per_second: int

    def target_config(self) -> str:
        """A GpuTargetConfigProto, as text."""
        features = "feature_extension: ACCELERATED_FEATURES" if self.generation >= 9 else ""
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 19 }}
            gpu_device_info {{
              name: "{self.name}"
              cuda_compute_capability {{ major: {self.generation} {features} }}
              core_count: {self.multiprocessors}
              fpus_per_core: {self.lanes}
              clock_rate_ghz: {self.gigahertz}
              shared_memory_per_core: {self.shared_memory}
              shared_memory_per_block_optin: {self.shared_memory - 1024}
              shared_memory_per_block: 49152
              l2_cache_size: {self.cache}
              device_memory_size: {self.memory}
              memory_bandwidth: {self.bytes_per_second}
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
              thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              registers_per_block_limit: 65536 registers_per_core_limit: 65536
              driver_version: "13.0.0" runtime_version: "13.0.0"
              compile_time_toolkit_version: "13.0.0" dnn_version: "9.19.0" cub_version: "3.1.2"
            }}"""

    def topology(self, count: int) -> dict[str, str]:
        """The plugin's options for one host with so many."""
        return {"topology": f"1x1x{count}", "target_config": self.target_config()}


_H100 = Gpu(
    "NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 84_942_979_072, 3_352 * 10**9
)
GPUS = {
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164 << 10, 40 << 20, 85 * 10**9, 2_039 * 10**9
    ),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100, name="NVIDIA H200", memory=150 * 10**9, bytes_per_second=4_800 * 10**9
    ),
}
