// A file for each year. Forecasts the day after tomorrow from the last week, and tests on the end.
//
//   tango run configs/forecast.jsonnet -i tango_safeloader
local ref(step) = { type: 'ref', ref: step };
local scaled(field) = field { normalize: true, dtype: 'float32' };

{
  steps: {
    files: { type: 'tango_safeloader.demo.MakeYears' },
    data: {
      type: 'safeloader::hdf5',
      path: ref('files'),
      concatenate: true,
      window: 9,
      fields: {
        past: scaled({ name: 't2m', rows: [0, 7] }),
        future: scaled({ name: 't2m', row: 8 }),
        land: scaled({ name: 'orography', whole: true }),
      },
      split_by: 'order',
      splits: { train: 0.8, test: 0.2 },
    },
    train: {
      type: 'safeloader::train',
      num_workers: 2,
      dataset_dict: ref('data'),
      train_dataloader: { batch_size: 32, shuffle: true },
      model: { type: 'tango_safeloader.demo.Forecaster', days: 7, cells: 32 },
      training_engine: { optimizer: { type: 'torch::Adam', lr: 0.002 } },
      train_epochs: 4,
    },
    evaluate: {
      type: 'safeloader::eval',
      num_workers: 2,
      model: ref('train'),
      dataset_dict: ref('data'),
      dataloader: { batch_size: 64 },
      metric_names: ['loss', 'no_change'],
    },
    report: { type: 'tango_safeloader.demo.ReportForecast', metrics: ref('evaluate') },
  },
}
