seed: 42
model:
  encoder:
    factors:
    - 2
    layers:
    - 1
    dims:
    - 16
    unmasked_dims:
    - 8
    feedforward_dims:
    - 16
    heads:
    - 2
    query_dims:
    - 4
    position_dims:
    - 4
    value_dims:
    - 12
    kernels:
    - 5
    position_encoding_dim: 48
    front_end_channels:
    - 2
    - 4
    - 4
  causal: true
  normalise_features: true
  transducer: true
  ctc: true
  vocab_size: 500
  context_size: 2
  predictor_dim: 8
  joiner_dim: 8
  durations: []
  attention_decoder: false
  attention_layers: 6
  attention_dim: 512
  attention_heads: 8
  attention_head_dim: 64
  attention_feedforward_dim: 2048
loss:
  backend: native
  rnnt_type: regular
  prune_range: 5
  lm_only_scale: 0.25
  am_only_scale: 0.0
  simple_weight: 0.5
  ctc_weight: 1.0
  fastemit: 0.0
  delay_penalty: 0.0
  attention_weight: 0.0
  consistency_weight: 0.0
  tdt_sigma: 0.05
schedule:
  kind: plan
  lr: 0.04
  warmup_start: 0.1
  reference_seconds: 4000.0
  lr_batches: 7500.0
  lr_epochs: 3.5
  lr_warmup_batches: 500.0
  loss_warmup_batches: 2000.0
  lr_warmup: 0.03
  loss_warmup: 0.1
  latency_start: 0.4
  decay: 0.5
  regulariser_start: 0.0
  regulariser_end: 120000.0
augment:
  speeds:
  - 1.0
  - 1.1
  noise_probability: 0.5
  noise_snr:
  - 10.0
  - 20.0
  warp_probability: 0.9
  time_warp: 0
  mask_probability: 0.9
  frequency_masks: 2
  frequency_mask_width: 12
  time_masks: 10
  time_mask_width: 100
  time_mask_fraction: 0.05
  join_fraction: 0.0
  join_pause: 3.0
  edge_pause: 0.0
  noise_only_fraction: 0.0
data:
  workers: null
  buckets: 30
  min_seconds: 0.0
  max_seconds: 30.0
  weights: null
train:
  epochs: 20.0
  max_steps: 204
  stop_at: 200
  step_seconds: 20.0
  batch_seconds: null
  chunk_sizes:
  - 16
  - 32
  - 64
  - -1
  left_contexts:
  - 64
  - 128
  - 256
  - -1
  optimiser: muon
  regularise: true
  device: auto
  precision: auto
  log_every: 50
  validate_every: null
  checkpoint_every: null
  keep_checkpoints: 3
  timeout_seconds: 900.0
finetune:
  model: null
  freeze: []
work_dir: /tmp/format_1/work
exp_dir: null
fit_to_data: true
corpus:
  name: custom
  demo: false
  root: null
  parts: null
  train: /tmp/format_1/train.tsv
  dev: /tmp/format_1/dev.tsv
  test: /tmp/format_1/test.tsv
  noise: null
  word_times: null
  allow_commands: false
  mirror: https://www.openslr.org/resources
features:
  sample_rate: null
  stored: true
text:
  case: upper
  punctuation: remove
vocab:
  kind: bpe
  size: 14
  model: null
  extend: false
average:
  fraction: 0.1
  epoch: null
  avg: null
  search: false
decode:
  methods: null
  chunks:
  - - 16
    - 128
  - - 32
    - 256
  beam: null
  blank_penalty: 0.0
  hotwords: null
  lm: null
  align_model: null
