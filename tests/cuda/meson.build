subdir('emulator')

cuda_support = static_library('cuda_support',
  '../support/network.c', '../support/team.c',
  'conformance.c',
  'errors.c',
  'large.c',
  'patches.c',
  'updates.c',
  'fixture.c',
  'updaters.c',
  include_directories: [test_include, cuda_include],
  dependencies: [cuda_headers, xxhash],
)
fixture = declare_dependency(
  link_with: [cuda_support, public_support],
  include_directories: test_include,
  dependencies: [math, threads, xxhash],
)

emulated_suite = executable('emulated_suite', 'main.c', 'emulated.c',
  dependencies: [malloc_faults, fixture, emulated_cuda_dep],
)
foreach part : ['exact', 'errors', 'patches:', 'emulated']
  test('emulated GPU, ' + part.strip(':'), emulated_suite, args: part, timeout: 900, suite: 'cuda')
endforeach
test('emulated GPU, planted faults', find_program('planted.sh'),
  args: [emulated_suite, meson.project_source_root() / 'cuda/kernels'],
  timeout: 300,
  suite: 'cuda',
)

test('emulated GPU, upkeep',
  executable('emulated_upkeep', 'upkeep.c', dependencies: [support, fixture, emulated_cuda_dep]),
  timeout: 300,
  suite: 'cuda',
)

# The same emulator, with kernels whose accesses are known.
probe_args = ['-DKERNEL_SOURCE="probes.cuh"', '-Wno-unused-function']
counters = executable('counters', 'counters.c', emulated_kernels,
  c_args: [emulated_kernel_args, probe_args],
  link_with: [
    emulator_machine,
    public_support,
    static_library('counted_probes', emulated_kernels,
      c_args: [counted_kernel_args, probe_args],
      include_directories: cuda_include,
    ),
  ],
  include_directories: [test_include, cuda_include],
  dependencies: [pulseloco_dep, cuda_headers, math, threads],
)
test('emulated GPU, counters', counters, suite: 'cuda')

costs = executable('costs', 'costs.c',
  include_directories: cuda_include,
  dependencies: [fixture, emulated_cuda_dep],
)
foreach name, options : {
  'a step': [],
  'a dithered step': ['--dither'],
  'a lean step': ['--lean'],
  'an offloaded lean step': ['--lean', '--offload', '--dither'],
  'an all-reduce': ['--allreduce'],
}
  test('emulated GPU, costs of ' + name, costs,
    args: options + ['--check', '1M'],
    timeout: 300,
    suite: ['cuda', 'huge'],
  )
endforeach

update_costs = executable('update_costs', 'update_costs.c', dependencies: [fixture, emulated_cuda_dep])
test('emulated GPU, costs of select and apply', update_costs, timeout: 300, suite: ['cuda', 'huge'])

sync_costs = executable('sync_costs', 'sync_costs.c', dependencies: [fixture, emulated_cuda_dep])
test('emulated GPU, costs of PULSESync', sync_costs, timeout: 900, suite: ['cuda', 'huge'])

test('occupancy', find_program('occupancy.py'),
  args: [cuda_kernels, architectures],
  suite: 'cuda',
)

test('no GPU', executable('no_gpu', 'no_gpu.c', dependencies: [fixture, pulseloco_cuda_dep]),
  suite: 'cuda',
)
gpu_suite = executable('gpu_suite', 'main.c', 'no_emulator.c', dependencies: [fixture, pulseloco_cuda_dep])
test('real GPU', gpu_suite, timeout: 1800, suite: 'gpu')
if get_option('python') and not mpi.found() and not meson.is_subproject()
  # What scripts/test-gpu copies.
  alias_target('gpu-bundle', gpu_suite, bench, bench_pair, emulated_library, python_libraries)
endif

if mpi.found() and not meson.is_subproject()
  shimmed = executable('shimmed', 'shimmed.c', '../support/data.c',
    link_with: emulator,
    include_directories: test_include,
    dependencies: [cuda_headers, mpi, math],
  )
  test('emulated GPU, programs', find_program('programs.sh'),
    args: [
      launch.full_path(),
      preload,
      shimmed,
      executable('emulated_example', gpu_example_source, dependencies: [emulated_cuda_dep, mpi, math]),
      executable('emulated_bench', bench_sources,
        include_directories: bench_include,
        dependencies: [emulated_cuda_dep, world, math],
      ),
      executable('emulated_bench_alone', bench_sources,
        include_directories: bench_include,
        dependencies: [emulated_cuda_dep, one_rank, math],
      ),
    ],
    depends: shim,
    timeout: 300,
    suite: 'mpi',
  )
endif
