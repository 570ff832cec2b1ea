"""What users call: the compile API, the commands and the attention front door."""
