minimal = executable('minimal', 'minimal.c', dependencies: [pulseloco_mpi_dep, math])

finetune = executable('finetune',
  'language_model/corpus.c',
  'language_model/main.c',
  'language_model/model.c',
  'language_model/options.c',
  c_args: ['-fno-math-errno', '-fno-trapping-math'],
  dependencies: [pulseloco_mpi_dep, math],
)
