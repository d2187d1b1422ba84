# Pre-train the binary backbone from DINOv2. Add --unlabeled DIR; then pass the result as --checkpoint.
version: 1
model_variant: bimobilenet
distill: true
foundation_teacher: facebook/dinov2-small
passes: unlabeled
resolution_lr: 320
seq_length_lr: 1
batch_size_per_gpu: 64
learning_rate_backbone: 2e-3
learning_rate_adapters: 2e-3
lr_schedule: cosine
warmup_steps: 500
epoch_end: 100
