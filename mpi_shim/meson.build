shim = shared_library('pulseloco_shim',
  'bindings.c',
  'groups.c',
  'interpose.c',
  'report.c',
  'settings.c',
  include_directories: private_include,
  dependencies: [pulseloco_mpi_dep, threads],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_rpath: '$ORIGIN',
)
install_headers('../include/pulseloco_shim.h')
