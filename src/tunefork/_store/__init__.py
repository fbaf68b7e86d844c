"""What is on disk: the journal, checkpoints and exports, and the readers of our folders and Ray's."""
