# Under the driver's name, which is how the shim knows that a program uses a GPU.
emulator = shared_library('cuda',
  'kernels.c',
  'machine.c',
  'memory.c',
  'nccl.c',
  'streams.c',
  'threads.c',
  c_args: ['-Wno-unknown-pragmas', '-fno-strict-aliasing'],
  link_args: '-Wl,-Bsymbolic',
  include_directories: cuda_include,
  dependencies: [cuda_headers, math, threads],
  soversion: 1,
)
emulated_library = shared_library('pulseloco_cuda',
  link_whole: cuda_host,
  link_with: [stateless, emulator],
  dependencies: [pulseloco_dep, core_dependencies],
  soversion: 0,
)
emulated_cuda_dep = declare_dependency(
  link_with: [emulated_library, emulator],
  dependencies: [pulseloco_dep, cuda_headers],
)
