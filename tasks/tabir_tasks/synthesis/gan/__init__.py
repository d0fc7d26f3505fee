"""A class-conditional GAN for small images, whose discriminator alone sees them and can learn by DP-SGD."""
