project('pulseloco', 'c',
  version: '0.3.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.60',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2'],
)

cc = meson.get_compiler('c')
pkgconfig = import('pkgconfig')
cpu = host_machine.cpu_family()

# Any 0.x release may change the ABI, so each has a soname of its own, such as libpulseloco.so.0.3.
version_parts = meson.project_version().split('.')
soversion = version_parts[0] + '.' + version_parts[1]

# Results are the same bits everywhere, so the compiler may not fuse or reorder arithmetic.
add_project_arguments('-D_GNU_SOURCE', '-fno-fast-math', '-ffp-contract=off', language: 'c')
add_project_arguments(
  cc.get_supported_arguments(
    '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
    '-Wno-missing-field-initializers',
  ),
  language: 'c',
)

math = cc.find_library('m', required: false)
threads = dependency('threads')
zstd = dependency('libzstd', version: '>= 1.4.0')
xxhash = dependency('libxxhash', version: '>= 0.8.0')
jansson = dependency('jansson', version: '>= 2.13')
has_cli = not get_option('cli').disabled()
if get_option('mpi_package') == ''
  mpi = dependency('mpi', language: 'c', required: get_option('mpi'))
else
  mpi = dependency(get_option('mpi_package'), method: 'pkg-config', required: get_option('mpi'))
endif

launch = find_program('scripts/launch')
public_include = include_directories('include')
subdir('collectives')
if mpi.found()
  subdir('mpi')
endif
subdir('cuda')
if has_cli
  subdir('cli')
endif
if get_option('python')
  subdir('python')
endif
if mpi.found()
  subdir('mpi_shim')
endif
if get_option('default_library') != 'static'
  subdir('cmake')
endif
if mpi.found() and not meson.is_subproject()
  subdir('examples')
endif
if (mpi.found() or has_cuda) and not meson.is_subproject()
  subdir('benchmarks')
endif

# Criterion does not run under qemu-user, so a cross build has a test program of its own.
emulates_neon = meson.is_cross_build() and cpu == 'aarch64' and get_option('tests').enabled()
tests = get_option('tests').disable_auto_if(meson.is_subproject())
criterion = dependency(emulates_neon ? '' : 'criterion', required: emulates_neon ? false : tests)
# Nor do the GPU's tests need it.
if criterion.found() or emulates_neon or (has_cuda and not tests.disabled())
  subdir('tests')
endif

summary({'MPI': mpi.found(), 'CUDA': has_cuda, 'command': has_cli, 'tests': criterion.found()}, bool_yn: true)
