test('updates',
  executable('update_test', 'test_conformance.c', 'test_errors.c', 'test_format.c', 'test_invariant.c',
    'test_upkeep.c',
    dependencies: [support, criterion],
  ),
  args: ['--jobs=2', '--verbose'],
  workdir: meson.current_source_dir() / '../golden',
  timeout: 600,
)
test('updates out of memory',
  executable('update_out_of_memory', 'out_of_memory.c', dependencies: [malloc_faults, support]),
  env: ['MALLOC_PERTURB_=0'],
  suite: 'faults',
)
