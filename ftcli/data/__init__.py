"""Files to micro-batches: record -> conversation -> Example -> Batch."""
