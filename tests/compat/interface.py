"""The interface of PyTorch/XLA 2.9, with the names that earlier releases had.

Each line under a module is a name, with its parameters if it is called.
"""

EVERYDAY = """
torch_xla
    device(index=None)
    devices()
    real_devices()
    device_count()
    sync(wait=False, reset_scope=True)
    compile(f=None, full_graph=False, name=None, max_different_graphs=None)
    step()
    manual_seed(seed, device=None)
    launch(fn, args=(), start_method='spawn', debug_single_process=False)
    __version__
    runtime
    _XLAC
    backends.set_mat_mul_precision(precision)
    backends.get_mat_mul_precision()
    experimental.eager_mode(enable)
    experimental.is_eager_mode()
    experimental.eager_mode_context(enable)
torch_xla.core.xla_model
    REDUCE_SUM
    REDUCE_MUL
    REDUCE_AND
    REDUCE_OR
    REDUCE_MIN
    REDUCE_MAX
    all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True)
    all_gather(value, dim=0, groups=None, output=None, pin_layout=True, channel_id=None,
        use_global_device_ids=None)
    reduce_scatter(reduce_type, input, scale, scatter_dim, shard_count, groups=None, output=None,
        pin_layout=True, channel_id=None, use_global_device_ids=None)
    all_to_all(value, split_dimension, concat_dimension, split_count, groups=None, pin_layout=True)
    collective_permute(value, pairs)
    collective_broadcast(tensors, root_ordinal=0, groups=None, pin_layout=True)
    all_gather_bucketized(input_list, dim=0, groups=None, output=None, pin_layout=False,
        bucket_cap_mb=160)
    reduce_scatter_bucketized(reduce_type, input_list, scale, scatter_dim, shard_count,
        groups=None, output=None, pin_layout=False, bucket_cap_mb=160)
    all_reduce_bucketized_gradients(gradients, scale, groups, pin_layout, bucket_cap_mb=0)
    send(value, channel_id)
    recv(output, channel_id)
    reduce_gradients(optimizer, groups=None, pin_layout=True)
    optimizer_step(optimizer, barrier=False, optimizer_args={}, groups=None, pin_layout=True)
    broadcast_master_param(model)
    rendezvous(tag, payload=b'', replicas=[])
    xla_rendezvous(payload=b'', ordinals=None, tag=None)
    mesh_reduce(tag, data, reduce_fn)
    do_on_ordinals(target, data=(), ordinals=(0,))
    mark_step(wait=False, reset_scope=True)
    xla_device(n=None, devkind=None)
    wait_device_ops(devices=[])
    unlazy(tensors)
    add_step_closure(closure, args=(), run_async=False)
    get_xla_supported_devices(max_devices=None, *older, devkind=None)
    xla_real_devices(devices=None)
    xla_device_hw(device)
    xla_device_kind(device=None)
    is_xla_tensor(tensor)
    set_replication(device, devices)
    xla_replication_devices(local_devices=None)
    get_local_ordinal()
    is_master_ordinal(local=True)
    master_print(*args, fd=None, local=False, flush=False)
    save(data, file_or_path, master_only=True, global_master=False)
    send_cpu_data_to_device(datas, device, input_sharding=None)
    _maybe_convert_to_cpu(data, convert=True)
    _fetch_gradients(optimizer)
    set_rng_state(seed, device=None)
    get_rng_state(device=None)
    fork_rng(device=None, enabled=True)
    get_memory_info(device=None)
    optimization_barrier_(tensors)
    get_stablehlo(tensors=None)
    get_stablehlo_bytecode(tensors=None)
    RateTracker(smooth_factor=None)
    RateTracker.add(self, count)
    RateTracker.rate(self)
    RateTracker.global_rate(self)
    xrt_world_size(defval=1)
    get_ordinal(defval=0)
    parse_xla_device(device)
torch_xla.core.functions
    all_reduce(reduce_type, value, scale=1.0, groups=None)
    all_gather(value, dim=0)
    distributed_mm(w, x, split=1)
    SyncBatchNorm(num_features, eps=1e-5, momentum=0.1)
torch_xla.core.xla_env_vars
    HOST_ORDINAL
torch_xla.runtime
    device_type()
    set_device_type(pjrt_device)
    world_size()
    global_ordinal()
    local_ordinal()
    global_device_count()
    local_device_count()
    addressable_device_count()
    process_index()
    process_count()
    local_process_count()
    host_index()
    global_runtime_device_count()
    addressable_runtime_device_count()
    global_runtime_device_attributes()
    runtime_device_attributes(device)
    use_spmd(auto=False)
    is_spmd()
    initialize_cache(path, readonly=False)
    get_num_cached_compilation_graph()
    is_bf16_supported()
    get_master_ip()
    using_pjrt()
torch_xla.experimental.pjrt
    using_pjrt()
    world_size()
    broadcast_master_param(model)
torch_xla.experimental.pjrt_backend
torch_xla.experimental.tpu
    version()
torch_xla._internal.tpu
    num_available_devices()
    get_tpu_env()
torch_xla.distributed.xla_backend
    ProcessGroupXla(prefix_store, rank, size, timeout)
torch_xla.distributed.xla_multiprocessing
    spawn(fn, args=(), nprocs=None, join=True, daemon=False, start_method='spawn')
    MpModelWrapper(model)
    MpModelWrapper.to(self, device)
    MpSerialExecutor()
    MpSerialExecutor.run(self, fn)
torch_xla.distributed.parallel_loader
    ParallelLoader(cpu_loader, devices, batchdim=0, batches_per_execution=1,
        loader_prefetch_size=16, device_prefetch_size=8, host_to_device_transfer_threads=1,
        input_sharding=None)
    ParallelLoader.per_device_loader(self, device)
    ParallelLoader.per_device_samples(self)
    ParallelLoader.close(self)
    MpDeviceLoader(loader, device, **kwargs)
torch_xla.experimental.plugins
    register_plugin(name, device_plugin)
    use_dynamic_plugins()
    DevicePlugin.library_path(self)
    DevicePlugin.client_create_options(self)
    DevicePlugin.physical_chip_count(self)
    DevicePlugin.host_index(self)
    DevicePlugin.configure_single_process(self)
    DevicePlugin.configure_multiprocess(self, local_rank, local_world_size)
    DevicePlugin.requires_xla_coordinator(self)
torch_xla._internal.pjrt
    run_multiprocess(fn, *args, start_method='spawn', **kwargs)
torch_xla.debug.metrics
    counter_names()
    counter_value(name)
    metric_names()
    metric_data(name)
    clear_counters()
    clear_metrics()
    clear_all()
    metrics_report()
    short_metrics_report(counter_names=None, metric_names=None)
    executed_fallback_ops()
torch_xla.debug.metrics_compare_utils
    parse_metrics_report(report, dehumanize=True)
torch_xla.debug.profiler
    start_server(port, only_on_master=True)
    start_trace(log_dir)
    stop_trace()
    trace(service_addr, logdir, duration_ms=1000, num_tracing_attempts=3, host_tracer_level=2,
        device_tracer_level=1, delay_ms=0, timeout_s=120, interval_s=5)
    trace_detached(service_addr, logdir, duration_ms=1000, num_tracing_attempts=3,
        host_tracer_level=2, device_tracer_level=1, delay_ms=0, timeout_s=120, interval_s=5)
    Trace(name, **kwargs)
    StepTrace(name, **kwargs)
    trace_me(scope)
torch_xla.distributed.fsdp
    XlaFullyShardedDataParallel(module, reshard_after_forward=True, flatten_parameters=False,
        execute_sharding_on_init=True, optimization_barrier_in_forward=True,
        optimization_barrier_in_backward=True, sync_on_finalization=False,
        disable_reshard_on_root=True, compute_dtype=None, buffer_dtype=None,
        fp32_reduce_scatter=False, sharding_groups=None, sharding_rank=None,
        sharding_world_size=None, shard_param_on_dim_0=False, pin_layout_in_collective_ops=True,
        reduce_scatter_bucket_size_mb=0, coalesce_all_gather_ops=False, auto_wrap_policy=None,
        auto_wrapper_callable=None, param_init_fn=None)
    XlaFullyShardedDataParallel.clip_grad_norm_(self, max_norm, norm_type=2.0, groups=None)
    XlaFullyShardedDataParallel.no_sync(self)
    XlaFullyShardedDataParallel.get_shard_metadata(self)
    checkpoint_module(module)
    consolidate_sharded_state_dicts(state_dict_list, shard_metadata)
    consolidate_sharded_model_checkpoints(ckpt_prefix, ckpt_suffix='*.pth', save_path='',
        save_model=True)
torch_xla.distributed.fsdp.wrap
    size_based_auto_wrap_policy(module, recurse, unwrapped_params, min_num_params=10**8,
        force_leaf_modules=None, exclude_wrap_modules=None)
    transformer_auto_wrap_policy(module, recurse, unwrapped_params, transformer_layer_cls)
    lambda_auto_wrap_policy(module, recurse, unwrapped_params, lambda_fn)
    always_wrap_policy
torch_xla.distributed.zero_redundancy_optimizer
    ZeroRedundancyOptimizer(params, optimizer_class, optimizer_dtype=None, grad_clipping=True,
        max_norm=None, pin_layout=True, sharding_groups=None, grad_norm_groups=None,
        lazy_init=False, bucket_cap_mb_all_gather=0, bucket_cap_mb_reduce_scatter=0,
        use_grad_acc_hook=False, save_master_weights=False, higher_cc_precision=False, **defaults)
    ZeroRedundancyOptimizer.step(self, closure=None, **kwargs)
    ZeroRedundancyOptimizer.zero_grad(self, set_to_none=False)
    ZeroRedundancyOptimizer.init_zero(self)
torch_xla.distributed.spmd
    xla_distribute_tensor
    xla_distribute_module
torch_xla.amp
    autocast(device, enabled=True, dtype=None, cache_enabled=True)
    GradScaler(init_scale=2.**16, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000,
        enabled=True, use_zero_grad=False)
    syncfree.SGD.step(self, closure=None, found_inf=None)
    syncfree.Adam.step(self, closure=None, found_inf=None)
    syncfree.AdamW.step(self, closure=None, found_inf=None)
torch_xla.utils.utils
    SampleGenerator(data, sample_count)
    getenv_as(name, type, defval=None)
    check_env_flag(name, default='')
    get_free_tcp_ports(n=1)
    for_each_instance(value, select_fn, fn)
    for_each_instance_rewrite(value, select_fn, fn)
    as_list(t)
    eprint(*args, **kwargs)
    LazyProperty(gen_fn)
    TmpFolder()
    TimedScope(msg='', printfn=None)
    DataWrapper()
torch_xla.utils.checkpoint
    checkpoint(function, *args, use_reentrant=True, **kwargs)
torch_xla.utils.serialization
    save(data, path, master_only=True, global_master=False)
    load(path)
torch_xla.utils.dlpack
    to_dlpack(xla_tensor)
    from_dlpack(ext_tensor)
torch_xla.test.test_utils
    print_training_update(device, step, loss, rate, global_rate, epoch=None, summary_writer=None)
    print_test_update(device, accuracy, epoch=None, step=None)
    now(format='%H:%M:%S')
    get_summary_writer(logdir)
    write_to_summary(summary_writer, global_step=None, dict_to_write={}, write_xla_metrics=False)
    close_summary_writer(summary_writer)
    mp_test(func)
torch_xla.stablehlo
    exported_program_to_stablehlo(exported_model, options=None)
    save_as_stablehlo(exported_model, stablehlo_dir, options=None)
    save_torch_model_as_stablehlo(torchmodel, args, path, options=None)
    StableHLOExportOptions
    StableHLOGraphModule.get_stablehlo_text(self, method_name=None)
    StableHLOGraphModule.get_stablehlo_bytecode(self, method_name=None)
    StableHLOGraphModule.save(self, directory_path, options=None)
    StableHLOGraphModule.load(directory_path)
torch_xla._XLAC
    _get_xla_tensors_text(tensors)
    _get_xla_tensors_hlo(tensors)
    _xla_get_tensor_id(tensor)
    _unsafe_buffer_pointer(tensor)
    _xla_sync_multi(tensors, devices, wait=True, sync_xla_data=True)
    _xla_warm_up_cache(tensors, devices)
    _get_xla_sharding_spec(t)
    _get_xla_tensor_debug_info(t)
    _get_graph_hash(tensors)
    _xla_set_mat_mul_precision(p)
    _xla_metrics_report()
    _get_executed_fallback_ops()
    _set_buffer_donation(t, flag)
    _get_buffer_donation(t)
    _clear_pending_irs(device)
"""
