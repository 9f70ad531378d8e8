"""What ranks exchange: collectives, gradients on either side of the reduce, and shards."""
