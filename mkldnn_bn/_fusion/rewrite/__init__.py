"""Source analysis: finds where a layer's output has one consumer, and edits those places."""
