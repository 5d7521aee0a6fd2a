emulator_machine = static_library('emulator_machine',
  'accesses.c',
  'machine.c',
  'memory.c',
  'nccl.c',
  'streams.c',
  'threads.c',
  c_args: '-fno-strict-aliasing',
  include_directories: cuda_include,
  dependencies: [cuda_headers, math, threads],
  pic: true,
)

emulated_kernels = files('kernels.c')
emulated_kernel_args = ['-Wno-unknown-pragmas', '-fno-strict-aliasing']
# ThreadSanitizer's instrumentation calls accesses.c, and its runtime is not linked. The level of
# optimisation is fixed so that the counts are. Replacing structs by scalars would cut a float4's
# access into four, and threading jumps would make several accesses of one.
counted_kernel_args = emulated_kernel_args + ['-DCOUNTED']
if cc.get_id() == 'gcc'
  counted_kernel_args += [
    '-fno-sanitize=all', '-fsanitize=thread', '--param=tsan-instrument-func-entry-exit=0',
    '-O2', '-g0', '-fno-lto', '-fno-tree-sra', '-fno-thread-jumps',
  ]
endif
counted_kernels = static_library('counted_kernels', emulated_kernels,
  c_args: counted_kernel_args,
  include_directories: cuda_include,
  pic: true,
)

# Under the driver's name, which is how the shim knows that a program uses a GPU.
emulator = shared_library('cuda', emulated_kernels,
  c_args: emulated_kernel_args,
  link_whole: [emulator_machine, counted_kernels],
  link_args: '-Wl,-Bsymbolic',
  include_directories: cuda_include,
  dependencies: [cuda_headers, math, threads],
  soversion: 1,
)
emulated_library = shared_library('pulseloco_cuda',
  link_whole: cuda_host,
  link_with: [stateless, emulator],
  dependencies: [pulseloco_dep, core_dependencies],
  soversion: soversion,
)
emulated_cuda_dep = declare_dependency(
  link_with: [emulated_library, emulator],
  dependencies: [pulseloco_dep, cuda_headers],
)
