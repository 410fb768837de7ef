// Recordings of subjects, whose diagnoses are in a table. Cross-validates by subject.
//
//   tango run configs/cross_validation.jsonnet -i tango_safeloader
local ref(step) = { type: 'ref', ref: step };
local folds = 3;

local fold(n) = {
  ['data_' + n]: {
    type: 'safeloader::hdf5',
    path: ref('study') { key: 'recordings' },
    table: { path: ref('study') { key: 'table' }, key: 'id', match: { name: 'subject' } },
    where: { name: 'quality', min: 0.1 },
    fields: {
      x: { name: 'signal', normalize: true, dtype: 'float32' },
      y: { table: 'diagnosis', classes: true },
    },
    split_by: { name: 'subject' },
    stratify: { table: 'diagnosis' },
    folds: folds,
    fold: n,
  },
  ['train_' + n]: {
    type: 'safeloader::train',
    num_workers: 2,
    dataset_dict: ref('data_' + n),
    train_dataloader: { batch_size: 32, shuffle: true },
    model: { type: 'tango_safeloader.demo.Classifier', classes: 2 },
    training_engine: { optimizer: { type: 'torch::Adam', lr: 0.003 } },
    train_epochs: 2,
  },
  ['evaluate_' + n]: {
    type: 'safeloader::eval',
    num_workers: 2,
    model: ref('train_' + n),
    dataset_dict: ref('data_' + n),
    test_split: 'validation',
    dataloader: { batch_size: 64 },
    metric_names: ['accuracy'],
  },
};

local numbers = std.range(0, folds - 1);

{
  steps: std.foldl(function(steps, n) steps + fold(n), numbers, {
    study: { type: 'tango_safeloader.demo.MakeStudy' },
    report: {
      type: 'tango_safeloader.demo.ReportFolds',
      folds: [ref('evaluate_' + n) for n in numbers],
    },
  }),
}
