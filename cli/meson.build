checkpoint_reader = files(
  'json_guard.c',
  'key_set.c',
  'model_names.c',
  'origin.c',
  'paths.c',
  'progress.c',
  'read_checkpoint.c',
  'references.c',
  'safetensors.c',
  'selection.c',
  'shard_index.c',
  'source.c',
)

# The Python package builds these into a library.
command_sources = checkpoint_reader + files(
  'keep_user_files.c',
  'convert.c',
  'copy_parts.c',
  'patch_keys.c',
  'export.c',
  'folder_swap.c',
  'inspect.c',
  'output_layout.c',
  'messages.c',
  'options.c',
  'outgoing.c',
  'overwrite.c',
  'patch_stack.c',
  'publish.c',
  'pull.c',
  'readers.c',
  'run.c',
  'verify.c',
)

cli = executable('pulseloco', 'main.c', command_sources,
  dependencies: core_dep,
  install: true,
)
