// Texts as flat tokens with offsets, on three topics of which two are rare.
//
//   tango run configs/ragged.jsonnet -i tango_safeloader
local ref(step) = { type: 'ref', ref: step };
local padded = { collate_fn: { type: 'safeloader::pad', fields: ['tokens'], value: 0 } };
local balanced = padded { batch_size: 32, sampler: { type: 'safeloader::balanced', field: 'y' } };
local bucketed = padded { batch_sampler: { type: 'safeloader::bucket', field: 'tokens', batch_size: 32 } };

{
  steps: {
    file: { type: 'tango_safeloader.demo.MakeTokens' },
    data: {
      type: 'safeloader::hdf5',
      path: ref('file'),
      fields: { tokens: { name: 'tokens', offsets: 'starts', dtype: 'int64' }, y: 'topic' },
      splits: { train: 0.7, validation: 0.1, test: 0.2 },
    },
    train: {
      type: 'safeloader::train',
      num_workers: 2,
      dataset_dict: ref('data'),
      train_dataloader: balanced,
      validation_split: 'validation',
      validation_dataloader: bucketed,
      model: { type: 'tango_safeloader.demo.BagOfTokens', vocabulary: 100, classes: 3 },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.1 } },
      train_epochs: 3,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: 2,
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: balanced,  // So that always naming the common topic scores only a third.
      metric_names: ['loss', 'accuracy'],
    },
    report: { type: 'tango_safeloader.demo.Report', metrics: ref('evaluate'), classes: 3 },
  },
}
