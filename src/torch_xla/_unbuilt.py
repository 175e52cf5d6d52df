"""The public names of PyTorch/XLA 2.9 that are not built. They import, and raise when used."""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from torch_pjrt._import_hook import after_import

_PALLAS = "Pallas kernels are not available; use scaled_dot_product_attention, or other PyTorch ops"
_INTERNAL = "it is a part of PyTorch/XLA's own workings; use the module's main calls"
_EXPORT = "exports have fixed shapes and plain types; use torch_xla.stablehlo, once for each shape"
_TENSORFLOW = "use torch_xla.stablehlo.save_as_stablehlo, and load its StableHLO in TensorFlow"
_PYTHON = "use Python's own library"

#: For each module of `torch_xla`, what to do instead, and the names.
NAMES: dict[str, tuple[str, str]] = {
    "core.dynamo_bridge": ('use torch.compile(backend="openxla")', "extract_compiled_graph"),
    "core.functions": ("use all_reduce and all_gather", "AllReduce AllGather AllReduceSumLayer"),
    "core.xla_builder": (
        "use the methods of Op, call_jax, or stablehlo_custom_call",
        "mkop mkleaf computation_from_module_proto create_placeholder_tensor FlattenedInputFunc "
        "CompiledCallableWithCache JaxFlattenedInputFunc JaxCallable XlaCallable",
    ),
    "core.xla_model": (
        _INTERNAL,
        "XLA_LIB DeviceContext check_view_sharing CoalescingBuckets MemoryInfo",
    ),
    "debug.frame_parser_util": (
        "use torch_pjrt.explain",
        "parse_frame_content create_report parse_frames process_frames",
    ),
    "debug.graph_saver": ("set XLA_SAVE_TENSORS_FILE", "save_tensors_graph"),
    "debug.metrics_compare_utils": (
        "compare the results of parse_metrics_report",
        "get_data_points_from_metrics_reports compare_metrics",
    ),
    "debug.metrics_saver": ("set XLA_METRICS_FILE", "save_metrics"),
    "debug.model_comparator": (
        "set TORCH_PJRT_EXECUTOR=verify, or use torch.testing.assert_close",
        "compare_tensors configure save tensor_file_compare compare",
    ),
    "debug.profiler": ("use StepTrace", "set_tracer_marked_step get_tracer_marked_step"),
    "distributed.data_parallel": (
        'use torch_xla.launch, whose start_method may be "thread"',
        "Context ThreadResult DataParallel",
    ),
    "distributed.fsdp.utils": (
        _INTERNAL,
        "dummy_all_gather dummy_all_reduce DummyReduceScatter BucketizedReduceScatter",
    ),
    "distributed.fsdp.wrap": ("pass auto_wrap_policy", "recursive_wrap"),
    "distributed.fsdp.xla_flatten_params_wrapper": (
        "parameters are never flattened; use them by their own names",
        "FlatParameter XlaFlattenParamsWrapper replace_by_prefix_",
    ),
    "distributed.fsdp.xla_fully_sharded_data_parallel": (
        _INTERNAL,
        "XLA_DISABLE_FUNCTIONALIZATION FLOAT_DTYPES TrainingState apply_to_tensors collect_tensors",
    ),
    "distributed.parallel_loader": (_INTERNAL, "PerDeviceQueue"),
    "distributed.spmd.api": (_INTERNAL, "with_xla"),
    "distributed.spmd.xla_sharded_tensor": (_INTERNAL, "no_dispatch"),
    "distributed.spmd.xla_sharding": (_INTERNAL, "aot_mark_sharding_fake"),
    "distributed.xla_backend": ("use torch.distributed.new_group", "new_xla_process_group"),
    "distributed.xla_multiprocessing": (
        "list the groups' ranks",
        "create_optimized_replica_groups",
    ),
    "experimental.assume_pure": (
        _INTERNAL,
        "j2t_autograd make_fake_inputs prepare_computation_inputs",
    ),
    "experimental.custom_kernel": (
        _PALLAS,
        "trace_pallas make_kernel_from_pallas paged_attention multi_queries_paged_attention "
        "ragged_paged_attention quantized_matmul_int8 repeat_with_fixed_output_size "
        "safe_empty_like generate_ctx_need_grad convert_torch_dtype_to_jax "
        "to_jax_shape_dtype_struct fa_custom_forward fa_custom_backward fa_custom_forward_fake "
        "fa_custom_backward_fake non_xla_attetion non_xla_ragged_paged_attention "
        "flash_attention_xla flash_attention_non_xla paged_attention_xla paged_attention_non_xla "
        "multi_queries_paged_attention_xla multi_queries_paged_attention_non_xla "
        "ragged_paged_attention_xla ragged_paged_attention_non_xla gmm_xla gmm_non_xla "
        "quantized_matmul_int8_xla quantized_matmul_int8_non_xla",
    ),
    "experimental.deprecation": (
        "use warnings.warn",
        "deprecated mark_deprecated register_deprecated",
    ),
    "experimental.dynamo_mark_sharding": ("", ""),
    "experimental.dynamo_set_buffer_donor": ("", ""),
    "experimental.gradient_accumulation": (_INTERNAL, "GradientAccumulationContext XlaBuildHelper"),
    "experimental.pallas_kernels": ("", ""),
    "experimental.pallas_kernels.multi_queries_paged_attention_kernel": (
        _PALLAS,
        "DEFAULT_MASK_VALUE MIN_BLOCK_SIZE MultiPageAsyncCopyDescriptor paged_attention "
        "paged_flash_attention_kernel",
    ),
    "experimental.pallas_kernels.quantized_matmul_kernel": (
        _PALLAS,
        "TUNED_BLOCK_SIZES unfold_args matmul_kernel quantized_matmul_int8 get_tpu_version "
        "get_tuned_block_sizes",
    ),
    "experimental.pallas_kernels.ragged_paged_attention_kernel": (
        _PALLAS,
        "DEFAULT_MASK_VALUE MIN_BLOCK_SIZE MultiPageAsyncCopyDescriptor make_sequence_metadata "
        "check_kernel_input paged_flash_attention_kernel ragged_paged_attention",
    ),
    "experimental.pallas_kernels.ragged_paged_attention_v2": (
        _PALLAS,
        "DEFAULT_MASK_VALUE MAX_PAGES_PER_SEQ TUNED_BLOCK_SIZES MultiPageAsyncCopyDescriptor cdiv "
        "next_power_of_2 simplify_key get_tpu_version get_device_name get_tuned_block_sizes "
        "get_min_page_size get_dtype_packing get_min_heads_per_blk dynamic_validate_inputs "
        "static_validate_inputs ragged_paged_attention ragged_paged_attention_kernel "
        "ref_ragged_paged_attention",
    ),
    "experimental.plugins": (
        "installed plugins are always found; use register_plugin for others",
        "using_dynamic_plugins default register_installed_plugins",
    ),
    "experimental.pytreeify": ("flatten the arguments with torch.utils._pytree", "pytreeify"),
    "experimental.quantized": (
        "use torch.fake_quantize_per_tensor_affine, or xla_quantized_matmul",
        "xla_quantize_per_tensor xla_quantize_per_channel xla_dequantize_per_tensor",
    ),
    "experimental.scan": (
        _INTERNAL,
        "Builder Scan value_and_grad_partitioned tree_flatten_none dynamic_update_slice "
        "dynamic_slice split",
    ),
    "experimental.splash_attention": (
        _PALLAS,
        "SplashAttention SplashAttentionConfig splash_attention splash_attention_jax_wrapper "
        "tpu_splash_attention_jax_call_wrapper sa_custom_forward sa_custom_forward_fake "
        "sa_custom_backward sa_custom_backward_fake",
    ),
    "experimental.stablehlo_custom_call": (
        _INTERNAL,
        "extract_custom_call_outputs_shape_dtype to_host_backward to_device_backward",
    ),
    "experimental.unbounded_dynamism_export": (
        _EXPORT,
        "wrap_func_as_nn_module call_function native_layer_norm_impl native_group_norm_impl "
        "native_layer_norm_pattern native_group_norm_pattern decompose_dynamic_native_layer_norm "
        "decompose_dynamic_native_group_norm decompose_dynamic_shape_select "
        "decompose_split_with_sizes flatten_embedding_indices_tensor remove_no_op_slice "
        "replace_dynamic_expand_with_xla_op replace_dynamic_view_with_xla_op "
        "dynamic_unsqueeze_to_view exported_program_has_symbolic_input_shape "
        "process_exported_program_with_symbolic_input",
    ),
    "experimental.xla_dynamic_reshape_ops": (
        _EXPORT,
        "dynamic_expand dynamic_expand_xla dynamic_expand_meta dynamic_view dynamic_view_xla "
        "dynamic_view_meta",
    ),
    "experimental.xla_marker": (
        "use torch.ops.xla.mark_tensor",
        "BoundaryMetadata BoundaryMetadataSerializer mark_tensor mark_tensor_xla mark_tensor_meta",
    ),
    "experimental.xla_mlir_debuginfo": (
        "use torch.ops.xla.write_mlir_debuginfo",
        "write_mlir_debuginfo write_mlir_debuginfo_tensor write_mlir_debuginfo_meta",
    ),
    "experimental.xla_quantized_matmul": ("use quantized_matmul", "quantized_matmul_xla"),
    "stablehlo": (
        "use the methods of StableHLOGraphModule",
        "VariableType VariableSignature InputLocation StableHLOFunctionMeta StableHLOFunc "
        "StableHLOJSONSerializer stablehlo_obj_hook StableHLOModelBundle XLAExportInterpreter",
    ),
    "tf_saved_model_integration": (
        _TENSORFLOW,
        "make_tf_function save_stablehlo_graph_as_tf save_torch_module_as_tf_saved_model main",
    ),
    "utils.buffer_donor_context": (
        "leave it out: a buffer is donated whenever nothing refers to it",
        "alias_with_buffer_donor_config",
    ),
    "utils.checkpoint": (
        "use checkpoint",
        "get_device_states set_device_states CheckpointStatus CheckpointFunction",
    ),
    "utils.checkpoint_tagger": ("use distributed_checkpoint.CheckpointManager", "CheckpointTagger"),
    "utils.closures": ("use xm.add_step_closure", "ClosureHandler AsyncClosureHandler"),
    "utils.keyd_queue": (_PYTHON, "QueueBase KeydQueue Queue"),
    "utils.stablehlo_test_utils": (
        _TENSORFLOW,
        "has_tf_package wrap_func_as_nn_module load_save_model_and_inference "
        "compare_exported_program_and_saved_model_result",
    ),
    "utils.utils": (_PYTHON, "shape flatten_nested_tuple list_copy_append"),
}

#: Modules that PyTorch/XLA defines some names in, with the module that has them here.
ALIASES = {
    "amp.autocast_mode": "amp",
    "amp.syncfree.adam": "amp.syncfree",
    "amp.syncfree.adamw": "amp.syncfree",
    "amp.syncfree.sgd": "amp.syncfree",
    "distributed.fsdp.state_dict_utils": "distributed.fsdp",
    "torch_xla": "",
    "version": "",
}


def refusing(name: str, why: str) -> Any:
    """A class, so that it also serves in `isinstance`, in annotations and as a base."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name} is not available: {why}")

    return type(name, (), dict.fromkeys(("__new__", "apply"), staticmethod(refuse)))


def _add_names(why: str, names: str, module: ModuleType) -> None:
    for name in names.split():
        setattr(module, name, refusing(name, why))


class _AbsentModules:
    """The last finder, which is asked only for modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "torch_xla" or not (inner in NAMES or inner in ALIASES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind will do."""

    def exec_module(self, module: ModuleType) -> None:
        if (home := ALIASES.get(module.__name__.partition(".")[2])) is not None:
            found = importlib.import_module(f"torch_xla.{home}".rstrip("."))
            module.__getattr__ = functools.partial(getattr, found)  # type: ignore[method-assign]


def install() -> None:
    sys.meta_path.append(_AbsentModules())
    sys.modules["torch_xla.amp.syncfree"].__path__ = []  # PyTorch/XLA's is a package.
    for name, (why, names) in NAMES.items():
        after_import(f"torch_xla.{name}", functools.partial(_add_names, why, names))
