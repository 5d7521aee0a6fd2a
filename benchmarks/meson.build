# The benchmarks draw their data, and validate, with the tests' own definition of a round.
bench_include = [include_directories('.', '../tests'), private_include]
workload = files('workload.c', '../tests/support/data.c', '../tests/support/definition.c')

bench = executable('pulseloco-bench',
  'allreduce/contenders.c',
  'allreduce/main.c',
  'allreduce/options.c',
  'allreduce/table.c',
  workload,
  include_directories: bench_include,
  dependencies: [pulseloco_mpi_dep, math],
  install: true,
  install_rpath: '$ORIGIN' / '..' / get_option('libdir'),
)

executable('kernel-bench', 'kernels.c', workload,
  include_directories: bench_include,
  dependencies: core_dep,
)
