"""Ways into the store: the Kafka worker, HTTP intake, log readers and replay."""
