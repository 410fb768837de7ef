// A file for each scan, several scans for each subject. Segments random crops of them.
//
//   tango run configs/scans.jsonnet -i tango_safeloader
local ref(step) = { type: 'ref', ref: step };
local crop(at) = { shape: [16, 16, 16], at: at, fields: ['image', 'mask'] };

{
  steps: {
    files: { type: 'tango_safeloader.demo.MakeScans' },
    data: {
      type: 'safeloader::hdf5',
      path: ref('files'),
      window: 'all',
      fields: { image: { name: 'raw', dtype: 'float32' }, mask: 'label' },
      split_by: { attr: 'subject' },
      splits: {
        train: { fraction: 0.8, crop: crop('random') },
        test: { fraction: 0.2, crop: crop('center') },
      },
    },
    train: {
      type: 'safeloader::train',
      num_workers: 2,
      dataset_dict: ref('data'),
      train_dataloader: { batch_size: 4, shuffle: true },
      model: { type: 'tango_safeloader.demo.Segmenter', classes: 2 },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.02 } },
      train_epochs: 4,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: 2,
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: { batch_size: 4 },
      metric_names: ['loss', 'accuracy'],
    },
    report: { type: 'tango_safeloader.demo.Report', metrics: ref('evaluate'), classes: 2 },
  },
}
