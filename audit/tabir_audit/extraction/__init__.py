"""Training-data extraction (Carlini et al., 2019): made-up secrets go in, and the model is asked for them."""
