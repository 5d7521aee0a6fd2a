private_include = [public_include, include_directories('.')]
core_dependencies = [math, threads, zstd, xxhash]

# Only these files are built for more than the baseline processor. kernels/dispatch.c decides at
# run time which may be called.
instruction_sets = {}
if cpu == 'x86_64'
  avx2_flags = ['-mavx2', '-mfma', '-mbmi', '-mbmi2', '-mpopcnt']
  instruction_sets = {
    'avx2': avx2_flags,
    'pext': ['-mbmi2', '-mpopcnt'],
    # Tuned for an Intel processor, compilers would otherwise vectorise plain C at 256 bits.
    'avx512': avx2_flags + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
    + cc.get_supported_arguments('-mprefer-vector-width=512'),
  }
elif cpu == 'aarch64'
  instruction_sets = {'neon': []}
endif

kernel_libraries = []
foreach name, flags : instruction_sets
  kernel_libraries += static_library('kernels_' + name, 'kernels' / name + '.c',
    c_args: flags,
    include_directories: private_include,
    dependencies: xxhash,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  )
endforeach

# These keep no state and export nothing, so the CUDA library links a copy of its own.
stateless = static_library('pulseloco_stateless',
  files(
    'allreduce/call.c',
    'allreduce/plan.c',
    'allreduce/workers.c',
    'base/error.c',
    'base/pool.c',
    'base/sized_struct.c',
    'base/workspace.c',
    'codec/position_classes.c',
    'codec/listed.c',
    'codec/packed.c',
    'codec/packet.c',
    'codec/positions.c',
    'codec/quanta.c',
    'codec/rice.c',
    'codec/rice_lists.c',
    'codec/values.c',
    'sync/checkpoint.c',
    'sync/delta_codec.c',
    'sync/patch_records.c',
    'sync/raw_codec.c',
    'sync/store.c',
    'sync/worker.c',
  ),
  include_directories: private_include,
  dependencies: core_dependencies,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# The tests link this to reach what the shared library hides.
core = static_library('pulseloco_core',
  files(
    'allreduce/allgather.c',
    'allreduce/choose_algorithm.c',
    'allreduce/choose_coding.c',
    'allreduce/gather_bytes.c',
    'allreduce/host_backend.c',
    'allreduce/host_chunk.c',
    'allreduce/message_body.c',
    'allreduce/names.c',
    'allreduce/pipeline.c',
    'allreduce/round.c',
    'allreduce/split.c',
    'allreduce/state.c',
    'allreduce/statistics.c',
    'allreduce/tensor_iter.c',
    'base/cores.c',
    'base/interrupt.c',
    'base/last_error.c',
    'comm/agreement.c',
    'comm/comm.c',
    'comm/config.c',
    'comm/log.c',
    'init.c',
    'kernels/dispatch.c',
    'kernels/local_settings.c',
    'kernels/scalar.c',
    'private.c',
    'sync/api.c',
    'sync/apply.c',
    'sync/atomic_file.c',
    'sync/broadcast.c',
    'sync/chain.c',
    'sync/chain_list.c',
    'sync/chain_lock.c',
    'sync/claim.c',
    'sync/directory.c',
    'sync/download.c',
    'sync/edits.c',
    'sync/follower.c',
    'sync/host_backend.c',
    'sync/host_deltas.c',
    'sync/location.c',
    'sync/object_store.c',
    'sync/packed_changes.c',
    'sync/notes.c',
    'sync/patch_index.c',
    'sync/patch_read.c',
    'sync/patch_write.c',
    'sync/pipeline.c',
    'sync/prune.c',
    'sync/publish.c',
    'sync/pull.c',
    'sync/route.c',
    'sync/segment.c',
    'sync/slice_map.c',
    'sync/slices.c',
    'sync/snapshot.c',
    'transport/batch.c',
    'transport/channel.c',
    'transport/exchange.c',
    'transport/link.c',
    'transport/mailbox.c',
    'transport/meter.c',
    'transport/stream.c',
    'transport/tcp_settings.c',
    'transport/waiting.c',
    'update/api.c',
    'update/block.c',
    'update/entries.c',
    'update/format.c',
    'update/host_backend.c',
    'update/host_select.c',
    'update/host_steps.c',
    'update/route.c',
    'update/shards.c',
    'update/updater.c',
    'update/visit.c',
  ),
  include_directories: private_include,
  dependencies: core_dependencies,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
core_dep = declare_dependency(
  link_with: [core, stateless] + kernel_libraries,
  include_directories: private_include,
  dependencies: core_dependencies,
)

libpulseloco = library('pulseloco',
  link_whole: [core] + kernel_libraries,
  link_with: stateless,
  dependencies: core_dependencies,
  version: meson.project_version(),
  soversion: soversion,
  install: true,
)
install_headers('../include/pulseloco.h', '../include/pulseloco_sync.h', '../include/pulseloco_update.h')
pkgconfig.generate(libpulseloco, description: 'An exact sparse all-reduce for slow links')
pulseloco_dep = declare_dependency(link_with: libpulseloco, include_directories: public_include)
meson.override_dependency('pulseloco', pulseloco_dep)
