minimal = executable('minimal', 'minimal.c', dependencies: [pulseloco_mpi_dep, math])
join_run = executable('join_run', 'join_run.c', dependencies: [pulseloco_mpi_dep, math])

finetune = executable('finetune',
  'language_model/corpus.c',
  'language_model/main.c',
  'language_model/model.c',
  'language_model/options.c',
  c_args: ['-fno-math-errno', '-fno-trapping-math'],
  dependencies: [pulseloco_mpi_dep, math],
)

if has_cuda
  gpu_example_source = files('gpu.c')
  gpu_example = executable('gpu', gpu_example_source, dependencies: [pulseloco_cuda_dep, mpi, math])
endif
