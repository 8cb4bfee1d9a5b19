"""From decisions to events: rejections, snapshots, demand and heartbeats."""
