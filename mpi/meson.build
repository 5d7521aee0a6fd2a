libpulseloco_mpi = library('pulseloco_mpi', 'streams.c', 'transport.c',
  include_directories: private_include,
  dependencies: [pulseloco_dep, mpi],
  gnu_symbol_visibility: 'hidden',
  version: meson.project_version(),
  soversion: soversion,
  install: true,
  install_rpath: '$ORIGIN',
)
install_headers('../include/pulseloco_mpi.h')
pkgconfig.generate(libpulseloco_mpi,
  name: 'pulseloco-mpi',
  description: 'pulseloco over MPI',
  requires: libpulseloco,
  libraries: mpi,
)
pulseloco_mpi_dep = declare_dependency(
  link_with: libpulseloco_mpi,
  dependencies: [pulseloco_dep, mpi],
)
meson.override_dependency('pulseloco-mpi', pulseloco_mpi_dep)
