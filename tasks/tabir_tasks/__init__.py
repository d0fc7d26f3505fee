"""What a job can be for. Each task has a folder, with the coordinator's side and the site's."""
