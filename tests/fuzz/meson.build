targets = {'packets': [], 'messages': [], 'patches': [], 'chains': [], 'updates': [], 'runs': simulated}
if has_cli
  targets += {
    'safetensors': declare_dependency(
      sources: checkpoint_reader,
      include_directories: include_directories('../../cli'),
      dependencies: jansson,
    ),
  }
endif

# scripts/fuzz links each target's library to libFuzzer.
with_fuzzer = '-fsanitize=fuzzer-no-link' in get_option('c_args')
foreach name, needs : targets
  target = static_library('fuzz_' + name, name + '.c', dependencies: [support, needs])
  # Each input of 'runs' is a whole simulated run, so that target gets fewer.
  copies = '-DCOPIES=@0@'.format(name == 'runs' ? 8 : 24)
  test('replayed ' + name,
    executable('replay_' + name, 'replay.c', c_args: copies, link_with: target, dependencies: support),
    timeout: 300,
    suite: 'fuzz',
  )
  if with_fuzzer
    executable('fuzz_' + name, link_whole: target, link_args: '-fsanitize=fuzzer', dependencies: support)
  endif
endforeach
