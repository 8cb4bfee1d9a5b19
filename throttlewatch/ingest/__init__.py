"""Ways into the store: the Kafka worker, HTTP intake and log readers."""
