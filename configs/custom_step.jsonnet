// Runs a SafeLoaderStep of your own, defined in custom_step.py.
//
//   tango run configs/custom_step.jsonnet -i tango_safeloader -i configs/custom_step.py
{
  steps: {
    file: { type: 'tango_safeloader.demo.MakeStripes', rows: 1000 },
    spread: {
      type: 'pixel_spread',
      path: { type: 'ref', ref: 'file' },
      // These two come from the mixin, and are not a part of the step's id.
      num_workers: 2,
      worker_options: { prefetch_factor: 4 },
    },
  },
}
