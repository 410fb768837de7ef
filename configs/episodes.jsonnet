// A group for each episode, of unequal length. Tells the task from a window of 16 steps.
//
//   tango run configs/episodes.jsonnet -i tango_safeloader
local ref(step) = { type: 'ref', ref: step };

{
  steps: {
    file: { type: 'tango_safeloader.demo.MakeEpisodes' },
    data: {
      type: 'safeloader::hdf5',
      path: ref('file'),
      groups: 'data/demo_*',
      window: 16,
      fields: { x: { name: 'obs/position', dtype: 'float32' }, y: { attr: 'task' } },
      split_by: 'group',
      splits: { train: 0.8, test: { fraction: 0.2, stride: 16 } },
    },
    train: {
      type: 'safeloader::train',
      num_workers: 2,
      dataset_dict: ref('data'),
      train_dataloader: { batch_size: 64, shuffle: true },
      model: { type: 'tango_safeloader.demo.Classifier', classes: 3 },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.003 } },
      train_epochs: 3,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: 2,
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: { batch_size: 32 },
      metric_names: ['loss', 'accuracy'],
    },
    report: { type: 'tango_safeloader.demo.Report', metrics: ref('evaluate'), classes: 3 },
  },
}
