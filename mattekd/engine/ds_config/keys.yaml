# The keys of DeepSpeed's JSON. tests/unit/test_ds_keys.py holds them to the installed DeepSpeed.

# At the top, those that do something here, and those that do not.
used: [train_batch_size, train_micro_batch_size_per_gpu, gradient_accumulation_steps, optimizer,
  scheduler, fp16, bf16, bfloat16, torch_autocast, amp, data_types, zero_optimization,
  gradient_clipping, prescale_gradients, gradient_predivide_factor, gradient_allreduce_op,
  communication_data_type, disable_allgather, deterministic_mode, disable_python_gc, tensorboard,
  csv_monitor, wandb, comet, steps_per_print, log_level, dump_state, wall_clock_breakdown,
  memory_breakdown, flops_profiler, comms_logger, timers, managed_gradient_accumulation,
  zero_allow_untested_optimizer, zero_force_ds_cpu_optimizer]
unused: [activation_checkpointing, aio, autotuning, checkpoint, compile, compression_training,
  curriculum_learning, data_efficiency, data_parallel_size, dataloader_drop_last, datastates_ckpt,
  eigenvalue, elasticity, expert_parallel, graph_harvesting, hifloat8, hybrid_engine, low_precision,
  nebula, pipeline, progressive_layer_drop, quantization, quantize_training,
  seq_parallel_communication_data_type, sequence_parallel_size, sparse_attention, sparse_gradients,
  tensor_parallel, use_data_before_expert_parallelism, vocabulary_size, weight_quantization]

# The sections in which DeepSpeed refuses any other key.
closed:
  fp16: [enabled, auto_cast, loss_scale, initial_scale_power, loss_scale_window, hysteresis,
    consecutive_hysteresis, min_loss_scale, fp16_master_weights_and_grads]
  bf16: [enabled, immediate_grad_update, check_grad_overflow, bf16_master_weights_and_grads,
    bf16_optimizer_states]
  zero_optimization: [stage, contiguous_gradients, reduce_scatter, reduce_bucket_size,
    use_multi_rank_bucket_allreduce, allgather_partitions, allgather_bucket_size, overlap_comm,
    compute_grad_norm, retain_gpu_grad_partition_until_step, load_from_fp32_weights,
    elastic_checkpoint, offload_param, offload_optimizer, zenflow, reflow, sub_group_size,
    cpu_offload, cpu_offload_param, cpu_offload_use_pin_memory, prefetch_bucket_size,
    param_persistence_threshold, model_persistence_threshold, max_live_parameters,
    max_reuse_distance, gather_16bit_weights_on_model_save, module_granularity_threshold,
    use_all_reduce_for_fetch_params, allgather_sequential, stage3_prefetch_bucket_size,
    stage3_param_persistence_threshold, stage3_model_persistence_threshold,
    stage3_max_live_parameters, stage3_max_reuse_distance, stage3_module_granularity_threshold,
    stage3_gather_16bit_weights_on_model_save, stage3_gather_fp16_weights_on_model_save,
    stage3_use_all_reduce_for_fetch_params, stage3_allgather_sequential, ignore_unused_parameters,
    legacy_stage1, round_robin_gradients, parameter_alignment, zero_hpz_partition_size,
    zero_quantized_weights, zero_quantized_nontrainable_weights, zero_quantized_gradients,
    memory_efficient_linear, pipeline_loading_checkpoint, override_module_apply, leaf_module,
    log_trace_cache_warnings, enable_sanity_checks, save_muon_momentum_buffer_in_memory,
    mics_shard_size, mics_hierarchical_params_gather, zeropp_loco_param]
  zero_optimization.offload_optimizer: [device, nvme_path, buffer_count, pin_memory, pipeline_read,
    pipeline_write, fast_init, ratio, super_offload, cpuadam_cores_perc]
  zero_optimization.offload_param: [device, nvme_path, buffer_count, buffer_size, max_in_cpu,
    pin_memory]
  tensorboard: [enabled, output_path, job_name]
  csv_monitor: [enabled, output_path, job_name]
  wandb: [enabled, group, team, project]
  comet: [enabled, samples_log_interval, project, workspace, api_key, experiment_name,
    experiment_key, online, mode]
  comms_logger: [enabled, prof_all, prof_ops, verbose, debug]
  timers.throughput: [enabled, synchronized]
  tensor_parallel: [dtype, autotp_size, tp_overlap_comm, vocab_parallel_lm_head, tensor_parallel, tp,
    vocab_parallel_ce_backend, vocab_parallel_embedding, injection_policy_tuple, partition_config,
    preset_model, keep_module_on_host, replace_with_kernel_inject, kernel_inject]

# Those in which it passes other keys over.
open:
  optimizer: [type, params, legacy_fusion]
  scheduler: [type, params]
  torch_autocast: [enabled, dtype, lower_precision_safe_modules]
  amp: [enabled, opt_level]
  data_types: [grad_accum_dtype, param_dtype, buffer_dtype, keep_in_fp32_modules]
  timers: [throughput]
  flops_profiler: [enabled, recompute_fwd_factor, profile_step, module_depth, top_modules, detailed,
    output_file]
  activation_checkpointing: [partition_activations, contiguous_memory_optimization,
    cpu_checkpointing, number_checkpoints, profile, synchronize_checkpoint_boundary]
  aio: [block_size, queue_depth, intra_op_parallelism, single_submit, overlap_events, use_gds]
  checkpoint: [tag_validation, load_universal, universal_skip_expert_fp32, use_node_local_storage,
    parallel_write, checkpoint_serialization, writer]
  autotuning: [enabled, fast, results_dir, exps_dir, overwrite, start_profile_step,
    end_profile_step, metric, metric_path, tuner_type, tuner_early_stopping, tuner_num_trials,
    arg_mappings, model_info, model_info_path, mp_size, max_train_batch_size, min_train_batch_size,
    max_train_micro_batch_size_per_gpu, min_train_micro_batch_size_per_gpu,
    num_tuning_micro_batch_sizes]

# An optimizer's options that choose among ways to the same result, and those of the 1-bit ones.
implementation: [torch_adam, set_grad_none, fp32_optimizer_states, fused, foreach, ns_method]
compression: [freeze_step, cuda_aware, comm_backend_name, var_freeze_step, var_update_scaler,
  local_step_scaler, local_step_clipper, coeff_beta, factor_max, factor_min, factor_threshold]

# What is an error when it is turned on, and why.
refused:
  A small convolutional network is trained with data parallelism only.:
    [pipeline.stages, tensor_parallel.autotp_size, sequence_parallel_size, expert_parallel]
  It is for transformers.: [data_efficiency, hybrid_engine, quantization, hifloat8, low_precision]
  The passes differ in shape from step to step. See --compile.: [compile.deepcompile]
  Master weights and the optimizer's state are always fp32.: [fp16.fp16_master_weights_and_grads,
    bf16.bf16_master_weights_and_grads, bf16.bf16_optimizer_states]
  Only plain offload to the CPU is supported.: [zero_optimization.zenflow, zero_optimization.reflow,
    zero_optimization.offload_optimizer.super_offload]
  DeepSpeed has dropped it.: [compression_training, curriculum_learning, eigenvalue, elasticity,
    progressive_layer_drop, quantize_training, zero_optimization.legacy_stage1,
    zero_optimization.mics_shard_size, zero_optimization.mics_hierarchical_params_gather,
    zero_optimization.zeropp_loco_param]
