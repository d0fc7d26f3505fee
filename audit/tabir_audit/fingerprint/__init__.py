"""GAN forensics: learns the marks that generators leave in their images, and finds them in new ones."""
