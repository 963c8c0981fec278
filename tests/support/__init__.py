"""What the tests share: a graph builder, independent references, and guarded memory."""
