"""What keys asked of each policy, put together from the reports of all workers."""
