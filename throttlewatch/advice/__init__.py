"""What limits should be, judged from measured demand."""
