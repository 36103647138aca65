"""What users declare: channels, nodes, edges and topology files."""
