test('updates',
  executable('update_test', 'test_conformance.c', dependencies: [support, criterion]),
  args: ['--jobs=2', '--verbose'],
  timeout: 600,
)
