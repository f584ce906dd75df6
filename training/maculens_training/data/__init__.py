"""What a network learns from: targets, sampling, augmentation and batches."""
