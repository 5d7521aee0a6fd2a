# The benchmarks draw their data, and validate, with the tests' own definition of a round.
bench_include = [include_directories('.', '../tests'), private_include]
workload = files('workload.c', '../tests/support/data.c', '../tests/support/definition.c')

bench_sources = workload + files(
  'allreduce/contenders.c',
  'allreduce/main.c',
  'allreduce/on_host.c',
  'allreduce/options.c',
  'allreduce/table.c',
  has_cuda ? 'allreduce/on_gpu.c' : 'allreduce/no_gpu.c',
)
world_alone = files('allreduce/world_alone.c')
world = mpi.found() ? files('allreduce/world_mpi.c') : world_alone
world_dep = mpi.found() ? pulseloco_mpi_dep : pulseloco_dep
if has_cuda
  bench_include += cuda_include
endif

bench = executable('pulseloco-bench', bench_sources, world,
  include_directories: bench_include,
  dependencies: [world_dep, math, has_cuda ? pulseloco_cuda_dep : []],
  install: true,
  install_rpath: ':'.join(['$ORIGIN' / '..' / get_option('libdir')] + (has_cuda ? cuda_directories : [])),
)

executable('kernel-bench', 'kernels.c', workload,
  include_directories: bench_include,
  dependencies: core_dep,
)

executable('sync-bench', 'patches.c', workload,
  include_directories: bench_include,
  dependencies: [pulseloco_dep, math, zstd],
)
