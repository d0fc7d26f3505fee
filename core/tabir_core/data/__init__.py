"""From a site's files to records that a model can learn from."""
