checkpoint_reader = files('json_guard.c', 'safetensors.c', 'source.c')

cli = executable('pulseloco',
  checkpoint_reader,
  'convert.c',
  'export.c',
  'inspect.c',
  'main.c',
  'options.c',
  'pile.c',
  'progress.c',
  'publish.c',
  'pull.c',
  'verify.c',
  dependencies: [core_dep, jansson],
  install: true,
)
