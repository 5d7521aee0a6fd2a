test('sync',
  executable('sync',
    'test_broadcast.c', 'test_chains.c', 'test_deltas.c', 'test_patches.c', 'test_stores.c',
    dependencies: [support, criterion],
  ),
  args: ['--jobs=2', '--verbose'],
  timeout: 900,
  suite: 'sync',
)

if not has_cli
  test('command', find_program('sh'), args: ['-c', 'echo the command is disabled; exit 77'], suite: 'sync')
  subdir_done()
endif

chaos = executable('chaos', 'chaos.c',
  link_with: public_support,
  include_directories: test_include,
  dependencies: pulseloco_dep,
)
test('chaos', find_program('chaos.sh'), args: [chaos, cli], timeout: 600, suite: 'sync')

trainer = executable('trainer', '../cli/trainer.c', dependencies: pulseloco_dep)
stepped = executable('stepped', '../cli/stepped.c',
  objects: cli.extract_all_objects(recursive: false),
  dependencies: core_dep,
)
# Each group is a test of its own, so that one that must be skipped does not hide the others.
foreach name, modules : {
  'command': ['chains', 'files', 'follow', 'format', 'indexes', 'overwrite', 'races', 'selection'],
  'command memory': ['memory'],
  'command origins': ['origins'],
  'command owners': ['owners'],
}
  test(name, find_program('../cli/run.sh'),
    args: [cli, trainer, stepped, modules],
    # A sanitizer's runtime neither fits under a memory cap, nor lets a library be loaded before it.
    env: get_option('b_sanitize') == 'none' ? {'PULSELOCO_MALLOC_FAULTS': malloc_faults_library.full_path()} : {},
    depends: malloc_faults_library,
    timeout: 600,
    suite: 'sync',
  )
endforeach
