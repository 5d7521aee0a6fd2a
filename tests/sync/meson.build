test('sync',
  executable('sync', 'test_broadcast.c', 'test_chains.c', 'test_patches.c',
    dependencies: [support, criterion],
  ),
  args: ['--jobs=2', '--verbose'],
  timeout: 900,
  suite: 'sync',
)

if not jansson.found()
  test('command', find_program('sh'), args: ['-c', 'echo needs Jansson; exit 77'], suite: 'sync')
  subdir_done()
endif

chaos = executable('chaos', 'chaos.c',
  link_with: public_support,
  include_directories: test_include,
  dependencies: pulseloco_dep,
)
test('chaos', find_program('chaos.sh'), args: [chaos, cli], timeout: 600, suite: 'sync')
test('command', find_program('../cli/run.sh'),
  args: [cli, executable('trainer', '../cli/trainer.c', dependencies: pulseloco_dep)],
  # A sanitizer's runtime neither fits under a memory cap, nor lets a library be loaded before it.
  env: get_option('b_sanitize') == 'none' ? {'PULSELOCO_FAMINE': famine_library.full_path()} : {},
  depends: famine_library,
  timeout: 600,
  suite: 'sync',
)
