# The benchmarks draw their data, and validate, with the tests' own definition of a round.
bench_include = [include_directories('.', '../tests'), private_include]
workload = files('workload.c', '../tests/support/data.c', '../tests/support/definition.c')

bench_sources = workload + files(
  'allreduce/contenders.c',
  'allreduce/halves.c',
  'allreduce/main.c',
  'allreduce/on_host.c',
  'allreduce/options.c',
  'allreduce/table.c',
  has_cuda ? 'allreduce/on_gpu.c' : 'allreduce/no_gpu.c',
)
forked = files('allreduce/world_forked.c')
one_rank = declare_dependency(sources: forked, compile_args: '-DFORKED_RANKS=1', dependencies: threads)
two_ranks = declare_dependency(sources: forked, compile_args: '-DFORKED_RANKS=2', dependencies: threads)
world = one_rank
if mpi.found()
  world = declare_dependency(sources: files('allreduce/world_mpi.c'), dependencies: pulseloco_mpi_dep)
endif
if has_cuda
  bench_include += cuda_include
endif

bench = executable('pulseloco-bench', bench_sources,
  include_directories: bench_include,
  dependencies: [world, pulseloco_dep, math, has_cuda ? pulseloco_cuda_dep : []],
  install: true,
  install_rpath: ':'.join(['$ORIGIN' / '..' / get_option('libdir')] + (has_cuda ? cuda_directories : [])),
)

if has_cuda and not mpi.found()
  bench_pair = executable('pulseloco-bench-pair', bench_sources,
    include_directories: bench_include,
    dependencies: [two_ranks, pulseloco_cuda_dep, math],
  )
endif

executable('kernel-bench', 'kernels.c', workload,
  include_directories: bench_include,
  dependencies: core_dep,
)

executable('sync-bench', 'patches.c', 'checkpoint.c', workload,
  include_directories: bench_include,
  dependencies: [pulseloco_dep, math, zstd],
)

if mpi.found()
  executable('broadcast-bench', 'broadcast.c', 'checkpoint.c', workload,
    include_directories: bench_include,
    dependencies: [pulseloco_mpi_dep, pulseloco_dep, math],
  )
endif

# slownet compiles a copy of its own. This one is for the compiler's warnings and for clang-tidy.
executable('delay-switch', 'delay_switch.c', include_directories: private_include)
