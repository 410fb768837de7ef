// Makes a small HDF5 file, trains on it with two workers, and evaluates.
//
//   tango run configs/quickstart.jsonnet -i tango_safeloader
//
// Add `-w workspace` to cache the results. Then change num_workers: nothing is retrained.
local ref(step) = { type: 'ref', ref: step };
local num_workers = 2;

{
  steps: {
    file: { type: 'tango_safeloader.demo.MakeStripes' },
    data: {
      type: 'safeloader::hdf5',
      path: ref('file'),
      fields: { x: 'images', y: 'labels' },
      splits: { train: 0.8, test: 0.2 },
    },
    train: {
      type: 'safeloader::train',
      num_workers: num_workers,
      dataset_dict: ref('data'),
      train_dataloader: { batch_size: 64, shuffle: true },
      model: { type: 'tango_safeloader.demo.Classifier', classes: 4 },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.003 } },
      train_epochs: 4,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: num_workers,
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: { batch_size: 100 },
      metric_names: ['loss', 'accuracy'],
    },
    report: { type: 'tango_safeloader.demo.Report', metrics: ref('evaluate'), classes: 4 },
  },
}
