cmake_includes = []
foreach argument : has_cuda ? cuda_arguments : []
  cmake_includes += '"@0@"'.format(argument.replace('-isystem', ''))
endforeach

foreach name : ['pulseloco-config.cmake', 'pulseloco-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'version': meson.project_version(),
      'soversion': soversion,
      'libdir': get_option('prefix') / get_option('libdir'),
      'includedir': get_option('prefix') / get_option('includedir'),
      'has_mpi': mpi.found() ? 1 : 0,
      'has_cuda': has_cuda ? 1 : 0,
      'cuda_link': has_cuda ? ' '.join(cuda_link_arguments) : '',
      'cuda_include': ' '.join(cmake_includes),
    },
    install_dir: get_option('libdir') / 'cmake/pulseloco',
  )
endforeach
