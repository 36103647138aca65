"""What a node does through its `Context`: effects, questions, sleeps and children."""
