project('consumer', 'c', 'cpp')

executable('alone', 'alone.cpp', dependencies: dependency('pulseloco'))
executable('minimal', '../minimal.c',
  dependencies: [dependency('pulseloco-mpi'), meson.get_compiler('c').find_library('m')],
)
