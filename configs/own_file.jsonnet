// Trains a classifier on your own HDF5 file.
//
//   tango run configs/own_file.jsonnet -i tango_safeloader -w workspace \
//     -D path=scans.h5 -D x=images -D y=labels -D classes=10
//
// path is a file or a glob. x and y name its datasets: any numbers, and labels from 0 up.
local ref(step) = { type: 'ref', ref: step };
local classes = std.parseInt(std.extVar('classes'));

{
  steps: {
    data: {
      type: 'safeloader::hdf5',
      path: std.extVar('path'),
      fields: { x: std.extVar('x'), y: std.extVar('y') },
      splits: { train: 0.8, test: 0.2 },
    },
    train: {
      type: 'safeloader::train',
      num_workers: 'auto',
      dataset_dict: ref('data'),
      train_dataloader: { batch_size: 32, shuffle: true },
      model: { type: 'tango_safeloader.demo.Classifier', classes: classes },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.003 } },
      train_epochs: 10,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: 'auto',
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: { batch_size: 40 },
      metric_names: ['loss', 'accuracy'],
    },
    report: { type: 'tango_safeloader.demo.Report', metrics: ref('evaluate'), classes: classes },
  },
}
