# Adapt the published RVM MobileNetV3 (GPL-3.0) to a small set without wrecking it.
# Add your data, such as --dataset imagematte --imagematte-dir DIR --background-images-dir DIR.
version: 1
model_variant: mobilenetv3
checkpoint: published
passes: matting
batch_size_per_gpu: 2
freeze_bn: true  # A few clips give poor statistics.
learning_rate_backbone: 2e-6
learning_rate_aspp: 1e-5
learning_rate_decoder: 1e-5
warmup_steps: 50
lr_schedule: cosine
max_steps: 1000
schedule_steps: 1000
epoch_end: 100000
seq_length_lr: 8
validation_interval: 100
checkpoint_save_interval: 100
